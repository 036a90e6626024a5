"""Keeps a request from servers whose context is too short for it."""

import math
from collections.abc import Iterable, Sequence

from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.api.records import Endpoint
from warmroute.core.api.request import BYTES_PER_TOKEN, Prompt, Request
from warmroute.core.fleet.pools import stages


def listed_limits(endpoint: Endpoint) -> dict[str, int]:
    """Its `max_model_len` by base model. Under "" is its largest."""
    limits = {
        name: limit
        for name in endpoint.base_models
        if type(limit := (endpoint.models or {})[name].get("max_model_len")) is int and limit > 0
    }
    return limits and limits | {"": max(limits.values())}


class ContextLimits:
    def __init__(self) -> None:
        # By model, only where the servers differ. In most fleets it is empty, and costs nothing.
        self.uneven: dict[str, dict[Endpoint, int]] = {}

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

    def rebuild(self, endpoints: Iterable[Endpoint]) -> None:
        by_model: dict[str, dict[Endpoint, int]] = {}
        for endpoint in endpoints:
            for name, limit in listed_limits(endpoint).items():
                by_model.setdefault(name, {})[endpoint] = limit
        self.uneven = {name: by for name, by in by_model.items() if len(set(by.values())) > 1}


def _roomy(group: Iterable[Endpoint], limits: dict[Endpoint, int], tokens: float) -> set[Endpoint]:
    room = {each: limits.get(each, math.inf) for each in group}
    enough = min(tokens, max(room.values(), default=0))
    return {each for each, limit in room.items() if limit >= enough}


def _longest_prompt_tokens(request: Request) -> int:
    sizes = [len(ids) for ids in request.token_ids] or map(_text_bytes, request.prompts)
    return max(sizes, default=0) // BYTES_PER_TOKEN


def _text_bytes(prompt: Prompt) -> int:
    if type(prompt) is LongPrompt:
        return prompt.size
    return sum(len(part) for part in prompt if isinstance(part, bytes))
