"""Routing by prefix and load alone, which reads no timing."""

from collections.abc import Sequence

from warmroute.core import Cycle
from warmroute.core.prediction.load import ServerLoad
from warmroute.plugins.default_policy.cost import Costs
from warmroute.plugins.scorers.cache_aware import CacheAware, cache_aware_scores

_RULE = CacheAware.Params()


def simple_prices(cycle: Cycle, costs: Costs, servers: Sequence[ServerLoad]) -> list[float]:
    """The `cache-aware` preset's choice costs 0, and its last choice 1. Adapter slots are counted
    rather than predicted, so they keep their cost."""
    endpoints = [server.endpoint for server in servers]
    prices = [1 - score for score in cache_aware_scores(_RULE, costs.estimator.match, endpoints)]
    if costs.filling:  # That rule would never try a new server, which has nothing cached.
        prices = [-1.0 if s in costs.filling else p for p, s in zip(prices, servers, strict=True)]
    if cycle.request.adapter:
        return [price + costs.slot(s)[0] for price, s in zip(prices, servers, strict=True)]
    return prices
