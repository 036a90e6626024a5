"""Lets a team's requests start within its limits, and charges it for what they use."""

from time import monotonic

from warmroute.core import Refusal, Request
from warmroute.core.admission.team_limits import TeamLimits, Ticket
from warmroute.core.api.team import Team
from warmroute.core.fleet.context_limits import BYTES_PER_TOKEN
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.core.lifecycle.tokens import estimate_prompt, tokens_of


def check_countable(team: Team, request: Request) -> None:
    """For work that outlives its reply. The router never sees it end, or what it used."""
    if team.max_open_requests or (team.tokens_per_minute and request.generates):
        message = (
            f'The team "{team.name}" has limits, so it cannot start work that goes on after '
            "the reply, such as a background response or a video."
        )
        raise Refusal(403, "background_not_allowed", message)


class Charges:
    def __init__(self, limits: TeamLimits) -> None:
        self._limits = limits
        self._open: dict[RequestLifecycle, Ticket] = {}

    def admit(self, flight: RequestLifecycle, now: float) -> None:
        """Raises Refusal."""
        request = flight.request
        prompt = estimate_prompt(request)
        output = request.max_output_tokens if request.generates else 0
        if request.generates and not request.prompts:  # The config leaves its body unread.
            prompt = request.size // BYTES_PER_TOKEN
        elif output:
            output *= len(request.prompts)
        if ticket := self._limits.admit(request.team, prompt, output, now):
            self._open[flight] = ticket

    def follow_streams(self, now: float) -> None:
        """From a timer, which spares every chunk the work."""
        for flight, ticket in self._open.items():
            if flight.leg:
                self._limits.streamed(ticket, flight.leg.progress.events, now)

    def settle(self, flight: RequestLifecycle) -> None:
        if ticket := self._open.pop(flight, None):
            used = tokens_of(flight)
            exact = used.prompt > 0 and not used.estimated
            self._limits.settle(ticket, used.prompt, used.output, monotonic(), exact)
