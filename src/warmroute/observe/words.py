"""Numbers and error codes as they stand in a sentence."""

import re
from collections.abc import Sequence

from warmroute.core.api.miss_causes import MissCause

# Names that a sentence lists before it says how many more there are.
NAMES_LISTED = 4
# The codes that do not read well as they are.
_ERRORS = {
    "client_closed": "the client gave up",
    "backend_failed": "a server failed",
    "backend_timeout": "a server did not answer in time",
    "no_endpoints": "no server was in service",
    "model_unavailable": "no server in service had the model",
    "no_eligible_endpoint": "no server passed the filters",
    "saturated": "the servers were full",
    "ttl_expired": "the wait in the queue was too long",
}
_MISS_CAUSES: dict[str, str] = {
    MissCause.SYSTEM_MESSAGES: "The likely cause is system messages in mid-conversation, which vLLM"
    " moves to the front for some chat templates. Give vLLM a template that takes them anywhere, or"
    " start the router with --inline-system-messages.",
    MissCause.BILLING_BLOCK: "The likely cause is an x-anthropic-billing-header block that differs"
    " at each turn, and that this engine puts at the start of the prompt. Have the client leave it"
    " out.",
    MissCause.INSTRUCTIONS: "The likely cause is instructions or tools that differ at each turn of"
    " a stored chain. They come before its history.",
    MissCause.UNKNOWN: "The chat template may rewrite earlier turns, prefix caching may be off, or"
    " the server may have clients that bypass the router.",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(ms: float) -> str:
    if ms >= 1000:
        return f"{ms / 1000:,.{1 if ms < 10_000 else 0}f} s"
    return f"{ms:.{1 if ms < 10 else 0}f} ms"


def percent(share: float) -> str:
    """As on the dashboard, only all is 100% and only none is 0%."""
    if 0 < share < 0.01:
        return "under 1%"
    return f"{min(round(share * 100), 99) if share < 1 else 100}%"


def listing(items: Sequence[str]) -> str:
    if len(items) > NAMES_LISTED + 1:
        items = [*items[:NAMES_LISTED], f"{len(items) - NAMES_LISTED:,} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def error(code: str) -> str:
    """`code` is a refusal's, or the status that a server gave."""
    if code.isdigit():
        return f"status {code} from a server"
    return _ERRORS.get(code) or code.replace("_", " ")


def sentence(text: str) -> str:
    """A name at its start, such as a file's, keeps its case."""
    start = text[:1].upper() if text.partition(" ")[0].isalpha() else text[:1]
    return start + text[1:].rstrip(".") + "." if text else ""


def natural(name: str) -> list[str]:
    """A key that sorts customer-2 before customer-100."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def miss_cause(cause: str) -> str:
    """Empty for a cause that only a newer router knows."""
    return _MISS_CAUSES.get(cause, "")
