"""Tells an engine which of its data-parallel ranks is to run a request."""

from warmroute.core import Endpoint, Leg
from warmroute.wire.body import Body, edited
from warmroute.wire.engines import dialect_at

HEADER = "x-data-parallel-rank"


def can_choose(endpoint: Endpoint, route: str) -> bool:
    dialect = dialect_at(endpoint)
    return route in dialect.rank_header_routes or route in dialect.rank_field_routes


def header(leg: Leg) -> dict[str, str]:
    index = leg.rank_index
    return {} if index is None or _takes_field(leg) else {HEADER: str(index)}


def with_field(body: Body, leg: Leg) -> Body:
    """For one attempt only, since the next may go to a server without ranks."""
    index = leg.rank_index
    if index is None or not _takes_field(leg):
        return body
    return edited(body, {"routed_dp_rank": index})


def _takes_field(leg: Leg) -> bool:
    return leg.cycle.request.route in dialect_at(leg.endpoint).rank_field_routes
