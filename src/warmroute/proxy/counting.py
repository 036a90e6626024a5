"""Has a server count the tokens of a stream that it is about to continue."""

import asyncio

import msgspec

from warmroute.backends.connections import Connections
from warmroute.core import Endpoint
from warmroute.core.api.faults import Fault
from warmroute.front.resume import ServerDeclined
from warmroute.net.client import FetchError, fetch
from warmroute.wire.continuation import Continuation, Tokenized, limit_told
from warmroute.wire.engines import dialect_of


async def tokenize(
    connections: Connections,
    lines: bytes,
    timeout: float,
    endpoint: Endpoint,
    one_lacked_route: bool,
    rest: Continuation,
    path: str,
) -> tuple[dict[str, Tokenized], int | None]:
    """Raises FetchError if another server should be tried, and otherwise ServerDeclined."""
    # A server that has only just started has no engine yet. Its replies here will tell.
    engine = endpoint.metrics.engine
    if engine and not dialect_of(engine).continues_streams:
        raise ServerDeclined("the next server's engine is not known to do that safely")
    if (origin := connections.origins.get(endpoint)) is None:
        raise FetchError(Fault.UNREACHABLE)

    async def post(target: bytes, question: bytes) -> tuple[int, bytes]:
        status, answer = await fetch(origin, target, lines, timeout, question)
        if status >= 500 or status == 429:
            raise FetchError(Fault.BUSY if status in (429, 503) else Fault.SERVER_ERROR)
        return status, answer

    async def ask(question: bytes) -> Tokenized:
        status, answer = await post(b"/tokenize", question)
        # One server may be broken. If a second lacks the route too, so will the rest.
        if status == 404 and not one_lacked_route:
            raise FetchError(Fault.NOT_FOUND)
        try:
            return msgspec.json.decode(answer, type=Tokenized)
        except msgspec.DecodeError:
            reason = f"the next server's /tokenize gave no tokens (status {status})"
            raise ServerDeclined(reason) from None

    questions = rest.questions()
    asking = [asyncio.create_task(ask(question)) for question in questions.values()]
    try:
        answers = dict(zip(questions, await asyncio.gather(*asking), strict=True))
    finally:
        for task in asking:
            task.cancel()
    # Only now, when the server has shown that it counts tokens as vLLM does.
    _, refusal = await post(path.encode(), rest.limit_question())
    return answers, limit_told(refusal)
