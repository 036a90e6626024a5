"""What a request would cost with its prefill on one server and its decode on another."""

from collections.abc import Callable, Sequence

from warmroute.core import Cycle, Endpoint
from warmroute.core.prediction.estimate import Estimate
from warmroute.core.prediction.load import ServerLoad
from warmroute.core.prediction.timing import STEPS_TO_FIRST_TOKEN
from warmroute.plugins.default_policy.cost import Costs

# Only the cheapest are paired, which keeps the work in step with the fleet and not its square.
MOST_PREFILLERS_PAIRED = 4
# Simple routing and background work split a prompt of this size. Less is not worth a transfer.
SPLIT_TOKENS = 1024


def best_pairs(
    cycle: Cycle,
    costs: Costs,
    prefillers: Sequence[ServerLoad],
    decoders: Sequence[ServerLoad],
    transfer_seconds_per_token: Callable[[Endpoint, Endpoint], float],
) -> list[tuple[float, Estimate]]:
    """Each of the best prefill servers with the decode server that suits it best, and its price."""
    estimator, now, random = costs.estimator, cycle.now, cycle.rng.random
    hosts = []
    for server in decoders:
        local = estimator.on(server, now)
        delay = local.wait + local.step * STEPS_TO_FIRST_TOKEN
        price = costs.per_step * local.step + costs.per_delay * delay
        if estimator.adapter:
            price += costs.slot(server)[0]
        hosts.append((price, local, delay))
    sources = []
    for server, price in zip(prefillers, costs.prices(prefillers, now), strict=True):
        source = estimator.on(server, now)
        # A prefill server's decode step is no concern of this request's.
        sources.append((price - costs.per_step * source.step, random(), source))
    pairs = []
    for source_price, _, pair in sorted(sources, key=lambda s: s[:2])[:MOST_PREFILLERS_PAIRED]:
        options = []
        for price, host, delay in hosts:
            if host.decoder is not pair.prefiller:
                # The decode server fetches only what it does not have.
                each = transfer_seconds_per_token(pair.prefiller.endpoint, host.decoder.endpoint)
                seconds = host.new_tokens * each
                total = price + (costs.per_delay + costs.per_transfer) * seconds
                options.append((total, random(), host, seconds, delay))
        if options:
            price, _, host, pair.transfer, delay = min(options, key=lambda option: option[:2])
            pair.decoder, pair.decoder_step = host.decoder, host.step
            pair.ttft += pair.transfer + delay
            pair.blocked |= host.blocked
            pairs.append((source_price + price, pair))
    return pairs
