from pydantic import Field

from warmroute.core import Parameters, Plugin, Request
from warmroute.core.api.request import DEFAULT_TENANT

# Those of Claude Code, OpenCode, Codex and older builds of Codex.
SESSION_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "session-id", "session_id")
# As for a tenant that a client names. Session ids are far shorter.
MAX_SESSION_CHARS = 256


class AgentIdentity(Plugin, type="agent-identity"):
    """Make a coding agent's session the tenant of a request that names none."""

    class Params(Parameters):
        additional_session_headers: list[str] = Field(
            default_factory=list,
            description="Tried in order, before the headers of Claude Code, OpenCode and Codex.",
        )

    params: Params

    def on_arrival(self, request: Request) -> None:
        if request.tenant == DEFAULT_TENANT and not request.team:
            names = (*self.params.additional_session_headers, *SESSION_HEADERS)
            sessions = (request.header(name.strip()) for name in names)
            request.tenant = next(filter(None, sessions), DEFAULT_TENANT)[:MAX_SESSION_CHARS]
