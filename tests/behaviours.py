"""What holds on every API, streamed or whole, through either front end.

Each takes a maker of conversations, a router, and its simulated servers, which have the adapter
"sql". They share those, so they compare counts before and after.
"""

import anthropic
import openai
import pytest

from tests.processes import metric
from warmroute.sim.faults import InjectedFault, Kind

LONG = "Tell me more. " * 200
BLOCK_TOKENS = 16


async def _metrics(router, *names):
    """Only their own lines are parsed, as the whole page would be most of this suite's time."""
    await router.settled()
    lines = (await router.get("/metrics", admin=True)).body.splitlines(keepends=True)
    names = [f"llm_d_epp_request_{name}" for name in names]
    page = b"".join(line for line in lines if line.decode().startswith(tuple(names)))
    return [metric(page, name) for name in names]


async def a_later_turn_finds_its_cache_and_is_counted_as_the_engine_did(begin, router, servers):
    sums = "input_tokens_sum", "output_tokens_sum", "cached_tokens_sum"
    before = await _metrics(router, *sums)
    talk = begin(model="sql")
    first, second = await talk.say(LONG), await talk.say("And then?")
    assert (first.model, first.text, first.usage[1]) == ("sql", " the sun set", 3)
    assert first.usage[2] < 2 * BLOCK_TOKENS
    assert first.usage[0] - BLOCK_TOKENS <= second.usage[2] < second.usage[0]
    totals = map(sum, zip(before, first.usage, second.usage, strict=True))
    assert await _metrics(router, *sums) == list(totals)


async def a_tool_is_called_and_its_result_answered(begin, router, servers):
    talk = begin(tools=True)
    first = await talk.say(LONG)
    assert first.call[1:] == ("read", {"path": " the sun set", "line": 1})
    second = await talk.give_result(first.call, "The file is empty.")
    assert (second.text, second.call) == (" the sun set", None)
    assert second.usage[2] >= first.usage[0] - BLOCK_TOKENS


async def only_a_stream_has_a_first_token(begin, router, servers):
    talk, (before,) = begin(tools=True), await _metrics(router, "ttft_seconds_count")
    await talk.say("Hi")
    assert await _metrics(router, "ttft_seconds_count") == [before + talk.stream]


async def a_rewritten_model_is_named_as_the_client_did(begin, router, servers):
    talk = begin(model="alias", extra_headers={"x-llm-d-model-name-rewrite": "sql"})
    assert (await talk.say("Hi")).model == "alias"


async def an_unknown_model_raises_not_found(begin, router, servers):
    with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match="nobody"):
        await begin(model="nobody").say("Hi")


async def a_failure_in_mid_answer_raises_and_the_retry_is_answered(begin, router, servers):
    """An answer that has called a tool cannot be continued on any API."""
    for server in servers:
        server.fault = InjectedFault(Kind.LATE_ERROR)
    try:
        with pytest.raises((openai.APIError, anthropic.APIError)):
            await begin(tools=True).say("Hi")
    finally:
        for server in servers:
            server.fault = None
    assert (await begin(tools=True).say("Hi")).call


ALL = (
    a_later_turn_finds_its_cache_and_is_counted_as_the_engine_did,
    a_tool_is_called_and_its_result_answered,
    only_a_stream_has_a_first_token,
    a_rewritten_model_is_named_as_the_client_did,
    an_unknown_model_raises_not_found,
    a_failure_in_mid_answer_raises_and_the_retry_is_answered,
)
