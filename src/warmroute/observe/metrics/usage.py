"""Each team's requests and tokens."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from warmroute.core.api.shares import Shares
from warmroute.core.lifecycle.result import NO_TOKENS, RequestResult
from warmroute.observe.metrics.plugins import counter
from warmroute.observe.metrics.requests import is_label
from warmroute.observe.metrics.series import OTHER

# Room for 2,000 adapters that each have one team, with and without estimates. Past its share of
# that, a team's further models have one label, so the team's total stays right.
MAX_SERIES = 5000
_KINDS = ("prompt", "output", "cached")


class UsageMetrics:
    def __init__(self) -> None:
        # By team and outcome.
        self.requests: Counter[tuple[str, str]] = Counter()
        # One count for each of `_KINDS`, by team, model and whether they are estimates.
        self._tokens: dict[tuple[str, str, bool], list[int]] = {}
        self._shares = Shares(MAX_SERIES)

    def ended(self, result: RequestResult) -> None:
        request, tokens = result.request, result.tokens()
        self.requests[request.team, result.error or "done"] += 1
        if tokens == NO_TOKENS:
            return
        model = request.client_model or request.catalog_name or request.model
        counts = self._tokens.get((request.team, model, tokens.estimated))
        if counts is None:
            if not (is_label(model) and self._shares.take(request.team)):
                model = OTHER
            counts = self._tokens.setdefault((request.team, model, tokens.estimated), [0, 0, 0])
        counts[0] += tokens.prompt
        counts[1] += tokens.output
        counts[2] += tokens.cached

    def families(self) -> Iterator[Metric]:
        if self.requests:
            meaning, labels = "Requests that have ended or were refused.", ["team", "outcome"]
            yield counter("warmroute_team_requests", meaning, labels, self.requests.items())
        rows = [
            ([team, model, kind, str(estimated).lower()], count)
            for (team, model, estimated), counts in self._tokens.items()
            for kind, count in zip(_KINDS, counts, strict=True)
        ]
        if rows:
            labels = ["team", "model_name", "kind", "estimated"]
            yield counter("warmroute_tokens", "Tokens of requests that have ended.", labels, rows)
