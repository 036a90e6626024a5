"""Finds a request's route when a gateway has put a prefix before it, or does not name it at all."""

import re
from collections.abc import Callable, Mapping

from warmroute.wire import apis, body
from warmroute.wire.body import Body

# KServe's prefix has two. The cap keeps the search short for a path of any length.
MAX_PREFIX_SEGMENTS = 8
# Nothing that a gateway or an engine might decode, drop or resolve: the path that we checked must
# be the one that arrives.
_SEGMENT = re.compile(rb"/(?!\.+/)[\w.~:@+=,-]+(?=/)")
_DOTS = re.compile(rb"/(\.|%2e){1,2}(/|$)", re.IGNORECASE)
_API_PATHS = frozenset(api.path.encode() for api in apis.APIS)
_PATH_HINTS = (b"x-original-path", b"x-forwarded-path")


def split_prefix(target: bytes, is_open: Callable[[bytes], bool]) -> tuple[bytes, bytes]:
    """The gateway's prefix, and the longest open route that the path ends in, with its query.

    Without such a route the prefix is empty, and the caller refuses the whole target.
    """
    if is_open(target):
        return b"", target
    path, end = target.partition(b"?")[0].rstrip(b"/"), 0
    if _DOTS.search(path):
        return b"", target
    for _ in range(MAX_PREFIX_SEGMENTS):
        # A route that we keep closed does not become a prefix and an open one.
        if path[end:] in _API_PATHS or not (segment := _SEGMENT.match(path, end)):
            break
        end = segment.end()
        # "/v1" alone is a client's wrong base URL, for which the refusal has a hint.
        if path[:end] != b"/v1" and is_open(target[end:]):
            return target[:end], target[end:]
    return b"", target


def guess(given: Mapping[bytes, bytes], data: Body, is_open: Callable[[bytes], bool]) -> bytes:
    """The likely route of a request whose gateway sends no path. Empty if nothing tells."""
    for name in _PATH_HINTS:
        if name in given and is_open(target := split_prefix(given[name], is_open)[1]):
            return target
    fields = body.raw_fields(data)
    if "messages" in fields:
        is_anthropic = b"anthropic-version" in given or "system" in fields
        return b"/v1/messages" if is_anthropic else b"/v1/chat/completions"
    if "prompt" in fields:
        return b"/v1/completions"
    if "input" in fields:
        # One text and nothing else fits both. Taking it for a generation errs towards more load.
        is_batch = re.match(rb'\[\s*["\[\d]', fields["input"])
        embeds = is_batch or "encoding_format" in fields or "dimensions" in fields
        return b"/v1/embeddings" if embeds else b"/v1/responses"
    return b"/inference/v1/generate" if "token_ids" in fields else b""
