"""Requests as coding agents send them: 240 messages and 25 tools on average, in about 400 KB.

Their fields stand in the order of opencode on chat, Claude Code on Messages and Codex on Responses.
The text is source code from Python's own library, with its quotes and newlines to escape.
"""

import json
import uuid
from functools import cache
from itertools import count, cycle
from pathlib import Path
from random import Random

from benchmarks import rig

# About two thirds of what the instant servers' caches hold, so that no session has to wait.
SESSIONS = 24
# A session is first seen at the smaller size, and is replaced at the larger. So one request in
# thirty repeats nothing but the system prompt and the tools.
LEAST_CALLS, MOST_CALLS = 105, 135
TOOLS, SYSTEM_BYTES, MEAN_RESULT_BYTES = 25, 14_000, 2_050
MARKER = {"cache_control": {"type": "ephemeral"}}


@cache
def _source():
    files = sorted(Path(json.__file__).parents[1].glob("*.py"))
    return "".join(file.read_text(errors="replace") for file in files)


def _text(rng, size):
    start = rng.randrange(len(_source()) - size)
    return _source()[start : start + size]


def _dump(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def _tool(rng, number):
    """Its name, its description and its schema."""
    fields = {f"field_{n}": {"type": "string", "description": _text(rng, 90)} for n in range(5)}
    schema = {"type": "object", "properties": fields, "required": list(fields)[:2]}
    return f"tool_{number}", _text(rng, 1400), schema | {"additionalProperties": False}


class Session:
    """Each call of a tool adds two messages. They are encoded once, which spares the client."""

    def __init__(self, rng, system, tools, calls):
        self.rng, self.id = rng, str(uuid.UUID(int=rng.getrandbits(128)))
        self.system, self.tools = system, _dump([self.tool(*each) for each in tools])
        self.messages, self.calls = self.opening(_text(rng, 600)), 0
        self.encoded = list(map(_dump, self.messages))
        while self.calls < calls:
            self.grow()

    def grow(self):
        rng, self.calls = self.rng, self.calls + 1
        arguments = {"field_0": _text(rng, 60), "field_1": _text(rng, 120)}
        call = f"call_{rng.getrandbits(96):x}", f"tool_{rng.randrange(TOOLS)}", arguments
        result = _text(rng, int(rng.uniform(0.05, 1.95) * MEAN_RESULT_BYTES))
        self.messages = self.exchange(_text(rng, 120), *call, result)
        self.encoded += map(_dump, self.messages)


class Chat(Session):
    path, header = "/v1/chat/completions", "x-session-id"

    def tool(self, name, description, schema):
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def opening(self, task):
        return [{"role": "system", "content": self.system}, {"role": "user", "content": task}]

    def exchange(self, remark, call_id, name, arguments, result):
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": call_id, "type": "function", "function": function}]
        return [
            {"role": "assistant", "content": remark, "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]

    def body(self):
        return (
            b'{"model":"base","max_tokens":32000,"messages":[%b],"tools":%b,"tool_choice":"auto",'
            b'"stream":true,"stream_options":{"include_usage":true}}'
        ) % (b",".join(self.encoded), self.tools)


class Messages(Session):
    path, header = "/v1/messages", "x-claude-code-session-id"

    def tool(self, name, description, schema):
        return {"name": name, "description": description, "input_schema": schema}

    def opening(self, task):
        return [{"role": "user", "content": [{"type": "text", "text": task}]}]

    def exchange(self, remark, call_id, name, arguments, result):
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        answer = {"tool_use_id": call_id, "type": "tool_result", "content": result}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": remark}, call]},
            {"role": "user", "content": [answer]},
        ]

    def body(self):
        """The cache markers move to the newest messages, and the billing block is new each time."""
        marked = [
            _dump(each | {"content": [*each["content"][:-1], each["content"][-1] | MARKER]})
            for each in self.messages
        ]
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={self.rng.getrandbits(20):05x};"
        system = [{"type": "text", "text": billing}, {"type": "text", "text": self.system} | MARKER]
        messages = b",".join([*self.encoded[: -len(marked)], *marked])
        return (
            b'{"model":"base","messages":[%b],"system":%b,"tools":%b,"metadata":{"user_id":"%b"},'
            b'"max_tokens":32000,"stream":true}'
        ) % (messages, _dump(system), self.tools, self.id.encode())


class Responses(Session):
    path, header = "/v1/responses", "session-id"

    def tool(self, name, description, schema):
        about = {"name": name, "description": description, "strict": False, "parameters": schema}
        return {"type": "function"} | about

    def opening(self, task):
        content = [{"type": "input_text", "text": task}]
        return [{"type": "message", "role": "user", "content": content}]

    def exchange(self, remark, call_id, name, arguments, result):
        about = {"name": name, "arguments": json.dumps(arguments | {"field_2": remark})}
        return [
            {"type": "function_call"} | about | {"call_id": call_id},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]

    def body(self):
        return (
            b'{"model":"base","instructions":%b,"input":[%b],"tools":%b,"tool_choice":"auto",'
            b'"parallel_tool_calls":true,"store":false,"stream":true,"prompt_cache_key":"%b"}'
        ) % (_dump(self.system), b",".join(self.encoded), self.tools, self.id.encode())


APIS = {"chat": Chat, "Messages": Messages, "Responses": Responses}


class AgentRequests:
    """The sessions take turns. With `are_new`, each is seen only once."""

    def __init__(self, api, are_new=False):
        self.kind, self.are_new, self.seeds = APIS[api], are_new, count()
        rng = Random(api)
        self.shared = _text(rng, SYSTEM_BYTES), [_tool(rng, number) for number in range(TOOLS)]
        spread = MOST_CALLS - LEAST_CALLS
        self.sessions = [self.new(LEAST_CALLS + n * spread // SESSIONS) for n in range(SESSIONS)]
        self.places = cycle(range(SESSIONS))

    def new(self, calls):
        return self.kind(Random(f"{self.kind.path} {next(self.seeds)}"), *self.shared, calls)

    def request(self, stream=True):
        session = self.sessions[place := next(self.places)]
        if self.are_new or session.calls >= MOST_CALLS:
            calls = session.calls if self.are_new else LEAST_CALLS
            session = self.sessions[place] = self.new(calls)
        else:
            session.grow()
        return rig.post(session.path, session.body(), f"{session.header}: {session.id}")
