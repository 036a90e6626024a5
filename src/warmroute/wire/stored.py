"""Where requests and replies name what a server has stored, such as a response."""

import re

from warmroute.wire.apis import ID, RESPONSES, Api
from warmroute.wire.prompts import Fields

_SAFE_ID = re.compile(ID.decode(), re.ASCII)
# The object's own id comes before those of its parts, in a stream's first event too.
_FIRST_ID = re.compile(rb'"id" ?: ?"(%b)"' % ID)
_ID_WITHIN_BYTES = 1024


def continued_by(fields: Fields) -> str:
    """The path of the response that a request continues, or ""."""
    name = fields.get("previous_response_id")
    return f"{RESPONSES.path}/{name}" if type(name) is str and _SAFE_ID.fullmatch(name) else ""


def made_by(api: Api, reply_start: bytes) -> str:
    """The path at which the server keeps this reply, or ""."""
    found = _FIRST_ID.search(reply_start, 0, _ID_WITHIN_BYTES)
    return f"{api.path}/{found[1].decode()}" if found else ""
