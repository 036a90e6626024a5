"""What a request would cost with its prefill on one server and its decode on another."""

from collections.abc import Sequence

from warmroute.plugins.risk.quote import Quote, Quoter
from warmroute.plugins.risk.tracker import STEPS_TO_FIRST_TOKEN

# Only the cheapest are paired, which keeps the work in step with the fleet and not its square.
PREFILLERS_TRIED = 4


def pair_quotes(quoter: Quoter, prefills: Sequence[Quote], decodes: Sequence[Quote]) -> list[Quote]:
    """Each of the best prefill servers, with the decode server that suits it best."""
    tracker, per_step, per_delay = quoter.tracker, quoter.per_step, quoter.per_delay
    match, distance = tracker.prefix.of(quoter.cycle), tracker.topology.distance
    per_transfer = per_delay + quoter.prices.transfer / tracker.mean_work
    random, hosts = quoter.cycle.rng.random, []
    for _, _, server, _, wait, _, step, blocked, _ in decodes:
        delay = wait + step * STEPS_TO_FIRST_TOKEN
        cost = per_step * step + per_delay * delay
        if quoter.adapter:
            cost += quoter.slot(server, tracker.placements.get(server.endpoint))[0]
        # The decode server fetches only what it does not have.
        missing = max(0, quoter.prompt - match.blocks.get(server.endpoint, 0) * match.block_tokens)
        hosts.append((cost, server, delay, missing, blocked))
    # A prefill server's decode step is no concern of this request's.
    ranked = sorted((quote[0] - per_step * quote[6], *quote[1:]) for quote in prefills)
    pairs = []
    for cost, _, source, ttft, wait, work, step, blocked, _ in ranked[:PREFILLERS_TRIED]:
        options = []
        for host_cost, host, delay, missing, host_blocked in hosts:
            if host is not source:
                transfer = missing * tracker.transfer[distance(source.endpoint, host.endpoint)]
                total = cost + host_cost + per_transfer * transfer
                first_token = ttft + transfer + delay
                stuck = blocked or host_blocked
                options.append(
                    (total, random(), source, first_token, wait, work, step, stuck, host)
                )
        if options:
            pairs.append(min(options))
    return pairs
