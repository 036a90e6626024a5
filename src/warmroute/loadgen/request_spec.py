"""A request's content, before it takes the shape of an API."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from warmroute.workload.api_bodies import Original

# A piece of a chat message, as the API spells it.
Part = dict[str, Any]
Content = str | list[Part]
# Role and content.
Message = tuple[str, Content]


class BenchError(Exception):
    """Why a run cannot start or go on, in words for the user."""


def missing_extra(what_needs: str) -> BenchError:
    return BenchError(f"{what_needs} more packages. Run: pip install 'warmroute[bench]'")


class RequestSpec(NamedTuple):
    messages: Sequence[Message]
    output_tokens: int
    # Used only if the server reports no usage.
    prompt_tokens: int
    session: str = ""
    # Fields of a chat request that are sent as a data set has them, in place of `messages`.
    verbatim: Mapping[str, Any] | None = None
    # A file's request goes to its own API as the file has it, since translating loses fields.
    original: Original | None = None


class Slot(NamedTuple):
    """A request's place in the run, and among its adapter's requests."""

    number: int
    adapter: str
    ordinal: int
    share: float


Source = Callable[[Slot], RequestSpec]
