"""Keeps a request from servers whose context is too short for it."""

import math
from collections.abc import Iterable, Sequence

from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import Request
from warmroute.core.fleet.pools import stages

# Exact for token ids, and about right for English.
BYTES_PER_TOKEN = 4


class ContextLimits:
    def __init__(self) -> None:
        # Each server's `max_model_len` by base model. Under "" is its largest.
        self._listed: dict[Endpoint, dict[str, int]] = {}
        # By model, only where the servers differ. In most fleets it is empty, and costs nothing.
        self.uneven: dict[str, dict[Endpoint, int]] = {}

    def read(self, endpoint: Endpoint) -> None:
        limits = {
            name: limit
            for name, entry in (endpoint.models or {}).items()
            if type(limit := entry.get("max_model_len")) is int and limit > 0
        }
        if limits:
            limits[""] = max(limits.values())
        if limits != self._listed.get(endpoint, {}):
            self._listed[endpoint] = limits
            self._compare()

    def forget(self, endpoint: Endpoint) -> None:
        if self._listed.pop(endpoint, None):
            self._compare()

    def of(self, endpoint: Endpoint, request: Request) -> float:
        """Infinite if it is unknown, or no different from the other servers'."""
        return self.uneven.get(request.base_model, {}).get(endpoint, math.inf)

    def narrow(
        self, request: Request, candidates: Sequence[Endpoint], above: float
    ) -> Sequence[Endpoint]:
        """`above` is a limit that an engine has found too short.

        Our count is an estimate. So where none seems to fit, those with the most room judge.
        """
        limits = self.uneven.get(request.base_model)
        if not limits:
            return candidates
        prompt = _longest_prompt_tokens(request)
        whole = max(prompt + (request.max_output_tokens or 1), above + 1)
        if whole <= min(limits.values()):
            return candidates
        decoders = [each for each in candidates if "decode" in stages(each)]
        helpers = [each for each in candidates if "decode" not in stages(each)]
        kept = _roomy(decoders, limits, whole) | _roomy(helpers, limits, prompt + 1)
        return [each for each in candidates if each in kept]

    def _compare(self) -> None:
        by_model: dict[str, dict[Endpoint, int]] = {}
        for endpoint, limits in self._listed.items():
            for name, limit in limits.items():
                by_model.setdefault(name, {})[endpoint] = limit
        self.uneven = {name: by for name, by in by_model.items() if len(set(by.values())) > 1}


def _roomy(group: Iterable[Endpoint], limits: dict[Endpoint, int], tokens: float) -> set[Endpoint]:
    room = {each: limits.get(each, math.inf) for each in group}
    enough = min(tokens, max(room.values(), default=0))
    return {each for each, limit in room.items() if limit >= enough}


def _longest_prompt_tokens(request: Request) -> int:
    sizes = [len(ids) for ids in request.token_ids] or [
        sum(len(part) for part in prompt if isinstance(part, bytes)) for prompt in request.prompts
    ]
    return max(sizes, default=0) // BYTES_PER_TOKEN
