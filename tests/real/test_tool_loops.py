"""Tool loops of the official clients on real vLLM, in each API. The last test kills a server."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import anthropic
import openai
import pytest

from tests import processes
from tests.real import servers
from tests.real.servers import MODEL
from tests.real.test_clients import START_SECONDS, STORE, TOOL_FLAGS

# The model's own template renders no tools, and takes system messages anywhere.
FLAGS = [*TOOL_FLAGS, "--chat-template", Path(__file__).with_name("system_first.jinja")]
# In tokens. The first are those of the default preset's index.
TWO_BLOCKS, VLLM_BLOCK = 2 * 128, 32
TURNS = 4
MARKER = {"cache_control": {"type": "ephemeral"}}
RULES = "You look after a small shop. Read a file before you change it, and say what you found. "
FILE = "def total(prices):\n    return sum(p.amount for p in prices if p.is_open)  # Line {}.\n"


@pytest.fixture(scope="module")
def engines():
    with ExitStack() as stack:
        started = [stack.enter_context(servers.start_vllm(FLAGS, STORE)) for _ in range(2)]
        yield [servers.ready(each, START_SECONDS) for each in started]


@contextmanager
def routing(engines, *flags):
    with processes.router([each.url for each in engines], *flags) as router:
        # What counts as a session depends on the size of the caches.
        yield router.wait_until(lambda: all(e["engine"] for e in router.endpoints()))


class Loop:
    """An agent whose model must call the tool `read` at every turn. Its turns are streamed."""

    def __init__(self, router, name, path="shop", rules=11):
        """With fewer `rules`, its first prompt is too short to be followed as a session."""
        self.router, self.name, self.path, self.turns = router, name, path, 0
        # Its opening keeps each loop out of the others' caches.
        self.system = f"Agent {name} of {router.port}. " + RULES * rules
        self.items = [{"role": "user", "content": "Read the file."}]
        schema = {"properties": {"path": {"enum": [path]}}, "required": ["path"]}
        self.schema = {"type": "object", **schema, "additionalProperties": False}
        self.tool = {"name": "read", "description": "Gives the text of a file.", "strict": True}
        self.openai = openai.OpenAI(base_url=router.url + "/v1", api_key="-", max_retries=0)
        self.on_output = lambda: None

    def turn(self, attempt=0):
        """Gives the router's record of it, and the cached tokens that the client was told."""
        request_id = f"{self.name}-{self.turns}-{attempt}"
        result = "".join(FILE.format(f"{self.turns}.{line}") for line in range(3))
        options = {"model": MODEL, "extra_headers": {"x-request-id": request_id}}
        arguments, cached = self.call(result, **options, extra_body={"temperature": 0})
        assert arguments == {"path": self.path}
        self.turns += 1
        url = f"{self.router.admin_url}/debug/decisions/{request_id}"
        self.router.wait_until(lambda: json.loads(processes.fetch(url))["outcome"] == "done")
        return json.loads(processes.fetch(url)), cached


class Chat(Loop):
    def call(self, result, **options):
        with self.openai.chat.completions.stream(
            messages=[{"role": "system", "content": self.system}, *self.items],
            tools=[{"type": "function", "function": self.tool | {"parameters": self.schema}}],
            tool_choice={"type": "function", "function": {"name": "read"}},
            stream_options={"include_usage": True},
            max_tokens=200,
            **options,
        ) as stream:
            for event in stream:
                if event.type == "tool_calls.function.arguments.delta":
                    self.on_output()
            reply = stream.get_final_completion()
        (call,) = reply.choices[0].message.tool_calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        calls = [{"id": call.id, "type": "function", "function": function}]
        self.items.append({"role": "assistant", "tool_calls": calls})
        self.items.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return json.loads(call.function.arguments), reply.usage.prompt_tokens_details.cached_tokens


class Messages(Loop):
    """As Claude Code does, it moves its cache marker and changes its billing block."""

    reminds = False

    def call(self, result, **options):
        client = anthropic.Anthropic(base_url=self.router.url, api_key="-", max_retries=0)
        system = [f"x-anthropic-billing-header: cch={self.turns};", self.system]
        with client.messages.stream(
            system=[{"type": "text", "text": text} for text in system],
            messages=self.items,
            tools=[self.tool | {"input_schema": self.schema} | ({} if self.turns else MARKER)],
            tool_choice={"type": "tool", "name": "read"},
            max_tokens=200,
            **options,
        ) as stream:
            for event in stream:
                if event.type == "content_block_delta":
                    self.on_output()
            reply = stream.get_final_message()
        (call,) = (block for block in reply.content if block.type == "tool_use")
        for item in self.items:
            if isinstance(item["content"], list):
                item["content"][-1].pop("cache_control", None)
        used = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}
        answer = {"type": "tool_result", "tool_use_id": call.id, "content": result, **MARKER}
        self.items.append({"role": "assistant", "content": [used]})
        self.items.append({"role": "user", "content": [answer]})
        if self.reminds:
            self.items.append({"role": "system", "content": f"You have had {self.turns} turns."})
        return call.input, reply.usage.cache_read_input_tokens


class Responses(Loop):
    is_stored, previous = False, openai.omit

    def call(self, result, **options):
        stream = self.openai.responses.create(
            instructions=self.system,
            input=self.items,
            tools=[{"type": "function", **self.tool, "parameters": self.schema}],
            tool_choice={"type": "function", "name": "read"},
            store=self.is_stored,
            previous_response_id=self.previous,
            max_output_tokens=200,
            stream=True,
            **options,
        )
        for event in stream:
            if event.type == "response.function_call_arguments.delta":
                self.on_output()
        if event.type != "response.completed":
            raise ConnectionError(event.type)
        reply = event.response
        (call,) = (item for item in reply.output if item.type == "function_call")
        output = {"type": "function_call_output", "call_id": call.call_id, "output": result}
        if self.is_stored:
            self.items, self.previous = [output], reply.id
        else:
            self.items += [call.to_dict(), output]
        return json.loads(call.arguments), reply.usage.input_tokens_details.cached_tokens


class Chain(Responses):
    is_stored = True


class Reminded(Messages):
    reminds = True


@pytest.fixture(scope="module")
def ran(engines):
    """The loops, by name. They run at once, since a batch decodes as fast as one."""

    def run(loop):
        turns = [loop.turn() for _ in range(TURNS)]
        figures = [(r["prompt_tokens"], r["predicted_cached_tokens"], hit) for r, hit in turns]
        print(loop.name, "prompt, predicted, cached:", figures)
        if loop.name == "reminded":  # While its misses are in the dashboard's window.
            url = loop.router.admin_url + "/debug/troubles"
            with suppress(RuntimeError):
                loop.router.wait_until(lambda: b"keep missing" in processes.fetch(url))
            loop.troubles = processes.fetch(url).decode()
        loop.records, loop.figures = [record for record, _ in turns], figures
        return loop.name, loop

    with routing(engines) as plain, routing(engines, "--inline-system-messages") as inlining:
        loops = [kind(plain, kind.__name__) for kind in (Chat, Messages, Responses, Chain)]
        loops += [Reminded(plain, "reminded"), Reminded(inlining, "inlined")]
        with ThreadPoolExecutor(len(loops)) as pool:
            return dict(pool.map(run, loops))


@pytest.mark.parametrize("name", ["Chat", "Messages", "Responses", "Chain", "inlined"])
def test_predicted_cached_tokens_are_within_two_blocks_on_every_turn(ran, name):
    loop = ran[name]
    assert all(abs(predicted - cached) <= TWO_BLOCKS for _, predicted, cached in loop.figures)
    assert all(cached > TWO_BLOCKS for _, _, cached in loop.figures[1:])
    assert not any("miss_cause" in record for record in loop.records)


def test_system_messages_in_mid_conversation_defeat_the_cache_and_are_named(ran):
    first, *_, last = ran["reminded"].records
    assert last["cached_tokens"] < first["prompt_tokens"]
    assert last["miss_cause"] == "system_messages"
    assert "--inline-system-messages" in " ".join(last["explanation"]["sentences"])
    assert "--inline-system-messages" in ran["reminded"].troubles


def test_inlining_them_keeps_the_cache(ran):
    for before, after in pairwise(ran["inlined"].records):
        assert after["cached_tokens"] >= before["prompt_tokens"] - VLLM_BLOCK


def test_killing_a_server_in_mid_turn_costs_each_loop_one_retry(engines):
    victim, survivor = engines
    # It takes so long to write that all three calls are half done at some moment.
    path = "/".join(f"shelf{number}" for number in range(6))
    kinds = [Chat, Messages, Responses]
    all_writing = threading.Barrier(len(kinds) + 1, action=victim.kill, timeout=300)

    def finish(loop):
        def wait_for_the_kill():
            loop.on_output = lambda: None
            all_writing.wait()

        loop.on_output = wait_for_the_kill
        with pytest.raises((openai.APIError, anthropic.APIError, ConnectionError)) as failure:
            loop.turn()
        print(loop.name, "was told:", repr(failure.value))
        return loop.turn(attempt=1), loop.turn()

    with routing(engines) as router, ThreadPoolExecutor(len(kinds)) as pool:
        address = survivor.url.removeprefix("http://")
        drain = [*processes.WARMROUTE, "drain", address, "--url", router.admin_url]
        subprocess.run(drain, check=True)
        results = pool.map(finish, [kind(router, kind.__name__, path, rules=2) for kind in kinds])
        router.wait_until(lambda: router.endpoints()[0]["in_flight"] == len(kinds))
        subprocess.run([*drain, "--undo"], check=True)
        all_writing.wait()
        for (retry, _), (after, cached) in results:
            assert retry["endpoint"] == after["endpoint"] == address
            assert retry["retries"] == after["retries"] == 0
            assert cached > retry["prompt_tokens"] - VLLM_BLOCK
        assert [each["in_flight"] for each in router.endpoints()] == [0, 0]
