"""For a gateway that forwards the client's request as it came, whatever the picker changes."""

from collections.abc import Mapping

from warmroute.core import Refusal
from warmroute.core.api.team import Team
from warmroute.front.team_cache import would_be_shared
from warmroute.wire import body, content_codings, headers, peer_fields, team_fields
from warmroute.wire.body import Body


def check(team: Team, given: Mapping[bytes, bytes], data: Body) -> None:
    """Refuses a request that is safe only once it has been edited."""
    if team.name and team.shares_cache is not True:
        raise would_be_shared("This gateway cannot add a cache salt")
    if not content_codings.is_plain(given.get(content_codings.HEADER, b"")):
        message = "This gateway cannot unpack a body for the engine. Send it uncompressed."
        raise Refusal(415, "unsupported_encoding", message)
    fields = body.raw_fields(data)
    # The gateway's own headers are not meant for the engine.
    names = {name.decode("latin-1") for name in headers.reserved(given)}
    names = {name for name in names if not name.startswith("x-gateway-")}
    if names := names | peer_fields.NAMES.intersection(fields):
        raise peer_fields.not_allowed(min(names))
    if team.name:
        names = {name.decode() for name in headers.NOT_FOR_TEAMS.intersection(given)}
        if names := names | team_fields.NOT_FOR_TEAMS.intersection(fields):
            message = f"A team may not set {min(names)}, and this gateway cannot remove it."
            raise Refusal(403, "field_not_allowed", message)
