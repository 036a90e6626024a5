"""Lets a team's requests start within its limits, and charges it for what they use."""

from time import monotonic

from warmroute.core import Leg, Refusal, Request
from warmroute.core.admission.team_limits import Reservation, TeamLimits
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.core.api.team import Team
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.core.lifecycle.result import RequestResult, estimate_prompt
from warmroute.observe.requests.request_log import predicted_cached_tokens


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
        self._open: dict[Request, tuple[RequestLifecycle, Reservation]] = {}

    def admit(self, lifecycle: RequestLifecycle, now: float) -> None:
        """Raises Refusal."""
        request = lifecycle.request
        prompt = estimate_prompt(request)
        output = request.max_output_tokens if request.generates else 0
        if request.generates and not request.prompts:  # The config leaves its body unread.
            prompt = request.size // BYTES_PER_TOKEN
        elif output:
            output *= len(request.prompts)
        if reservation := self._limits.admit(request.team, prompt, output, now):
            self._open[request] = lifecycle, reservation

    def placed(self, leg: Leg) -> None:
        """For each attempt, so that a warm turn does not keep the team in debt while it runs."""
        cycle = leg.cycle
        if not (admitted := self._open.get(cycle.request)):
            return
        reader, share = cycle.prefill or leg.endpoint, 0.0
        if reader.metrics.caches_prefixes is not False:
            cached = predicted_cached_tokens(cycle, reader).get(reader.name, 0)
            share = min(cached / max(cycle.request.prompt_estimate, 1), 1.0) if cached else 0.0
        if cycle.request.gave_way:  # What it has cached itself earns it no discount.
            share = min(share, admitted[1].cached_share)
        self._limits.placed(admitted[1], share, monotonic())

    def follow_streams(self, now: float) -> None:
        """From a timer, which spares every chunk the work."""
        for lifecycle, reservation in self._open.values():
            if lifecycle.leg:
                self._limits.streamed(reservation, lifecycle.leg.progress.events, now)

    def settle(self, result: RequestResult) -> None:
        if admitted := self._open.pop(result.request, None):
            (_, reservation), used = admitted, result.tokens()
            exact = used.prompt > 0 and not used.estimated
            cached = used.cached or result.usage.cached_tokens
            if cached and result.request.gave_way:  # Only the prediction leaves out its own cache.
                cached = min(cached, round(used.prompt * reservation.cached_share))
            self._limits.settle(reservation, used.prompt, used.output, monotonic(), exact, cached)
