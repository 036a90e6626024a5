from pydantic import Field

from warmroute.core import Parameters, Plugin, Request
from warmroute.core.api.request import DEFAULT_TENANT, MAX_SESSION_CHARS


class AgentIdentity(Plugin, type="agent-identity"):
    """Make a coding agent's session the tenant of a request that names none."""

    class Params(Parameters):
        additional_session_headers: list[str] = Field(
            default_factory=list,
            description="Tried in order, before the request's own session.",
        )

    params: Params

    def on_arrival(self, request: Request) -> None:
        if request.tenant == DEFAULT_TENANT and not request.team:
            given = (
                request.header(name.strip()) for name in self.params.additional_session_headers
            )
            session = next(filter(None, given), request.root_session)
            request.tenant = session[:MAX_SESSION_CHARS] or DEFAULT_TENANT
