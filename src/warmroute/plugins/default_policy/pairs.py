"""What a request would cost with its prefill on one server and its decode on another."""

from collections.abc import Sequence

from warmroute.plugins.default_policy.quote import Quote, Quoter
from warmroute.plugins.default_policy.server import ServerLoad
from warmroute.plugins.default_policy.tracker import STEPS_TO_FIRST_TOKEN

# Only the cheapest are paired, which keeps the work in step with the fleet and not its square.
PREFILLERS_TRIED = 4


def pair_quotes(
    quoter: Quoter, prefillers: Sequence[ServerLoad], decoders: Sequence[ServerLoad]
) -> list[Quote]:
    """Each of the best prefill servers, with the decode server that suits it best."""
    tracker, match, random = quoter.tracker, quoter.match, quoter.cycle.rng.random
    per_transfer = quoter.per_delay + quoter.prices.transfer / quoter.mean_work
    hosts = []
    for server in decoders:
        local = quoter.quote(server, 0.0)
        delay = local.wait + local.step * STEPS_TO_FIRST_TOKEN
        price = quoter.per_step * local.step + quoter.per_delay * delay
        if quoter.adapter:
            price += quoter.slot(server)[0]
        # The decode server fetches only what it does not have.
        missing = max(0, quoter.prompt - match.blocks.get(server.endpoint, 0) * match.block_tokens)
        hosts.append((price, server, delay, missing, local.blocked))
    pairs = list(map(quoter.quote, prefillers, quoter.local_prices(prefillers)))
    for pair in pairs:  # A prefill server's decode step is no concern of this request's.
        pair.price -= quoter.per_step * pair.step
    pairs.sort(key=lambda pair: (pair.price, random()))
    del pairs[PREFILLERS_TRIED:]
    for pair in pairs:
        source, options = pair.prefiller.endpoint, []
        for price, host, delay, missing, blocked in hosts:
            if host is not pair.prefiller:
                seconds = (
                    missing * tracker.transfer[tracker.topology.distance(source, host.endpoint)]
                )
                options.append(
                    (price + per_transfer * seconds, random(), host, seconds + delay, blocked)
                )
        if options:
            price, _, pair.decoder, delay, blocked = min(options)
            pair.price += price
            pair.ttft += delay
            pair.blocked |= blocked
    return [pair for pair in pairs if pair.decoder is not pair.prefiller]
