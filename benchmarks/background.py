"""Interactive traffic with and without an endless flood of background work, in virtual time.

The router has its default config. It knows only the latency targets, and each request's team and
priority. Usage: python -m benchmarks.background [SEED] [WORKLOAD...]
"""

import math
import sys
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random
from statistics import fmean

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.sim import profiles
from warmroute.sim.call import Call
from warmroute.sim.closed_loop import ClosedLoop, Crowd
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload import generated
from warmroute.workload.generated_agents import coding_agents
from warmroute.workload.item import Item

SERVERS, TPOT = 4, 0.05
USUAL_LOAD, PEAK_LOAD = 0.5, 0.9
# No run of text in a flood has a name that the interactive traffic uses.
FLOOD_NAMES = 1 << 50
# How long a flood that comes first has the fleet to itself.
HEAD_START_SECONDS = 15
# Far more than the servers run at once.
OPEN_REQUESTS = 250 * SERVERS
H100 = replace(profiles.load("llama8b-h100"), batch_tokens=1024)


@dataclass(frozen=True)
class Setup:
    spec: EngineSpec
    ttft_target: float
    # The default policy's, from docs/benchmarks.md: requests a second, or agents.
    capacity: float
    # The seconds of the start, of the usual load after that, and of the peak.
    phases: tuple[float, float, float]
    # Without one, the traffic is agents.
    generate: object = None
    # Fields of `Clients` that differ from the usual, and the priority of the flood.
    clients: dict = field(default_factory=dict)
    flood_priority: int = -1


SETUPS = {
    "uniform": Setup(EngineSpec(), 2.0, 46.7, (15, 25, 20), generated.no_reuse),
    "prefix": Setup(H100, 2.0, 47.0, (15, 25, 20), generated.shared_prefix),
    "agents": Setup(H100, 5.0, 20, (60, 180, 120)),
}
VARIANTS = {
    "no-targets": replace(SETUPS["uniform"], clients={"ttft_target": 0, "tpot_target": 0}),
    "not-streamed": replace(SETUPS["uniform"], clients={"stream": False}),
    "no-giving-way": replace(SETUPS["uniform"], clients={"can_give_way": False}),
    "flood-at-0": replace(SETUPS["uniform"], flood_priority=0),
}


def batch_job(rng):
    """One instruction, and a document to summarise or label. Answers average 300 tokens."""
    for name in count(1):
        document = min(rng.lognormvariate(math.log(1200), 0.8), 16_000)
        answer = min(rng.lognormvariate(math.log(235), 0.7), 2048)
        yield Item(0.0, [(0, 512), (name, math.ceil(document))], math.ceil(answer))


def same_shape(setup, rng):
    if setup.generate:
        return setup.generate(rng)
    return (
        item for session in coding_agents().replays(rng.randrange(99)) for item in session.items()
    )


class Flood:
    """A client that always has so many requests open."""

    def __init__(self, simulation, items, requests, team="batch", priority=-1):
        self.simulation, self.items, self.team, self.priority = simulation, items, team, priority
        self.calls = []
        for _ in range(requests):
            simulation.later(0, self._send)

    def _send(self):
        item = next(self.items)
        segments = [(name + FLOOD_NAMES, tokens) for name, tokens in item.segments]
        item = Item(0.0, segments, item.output_tokens, priority=self.priority, tenant=self.team)
        self.calls.append(call := Call(self.simulation, item))
        call.on_end = self._send
        call.flight.start(self.simulation.now)


def send_at_rates(simulation, items, rates, priority=10):
    """`rates` are (start, end, requests a second). Gives a list that fills with the records."""
    records, last = [], 0.0

    def send(item):
        call = Call(simulation, item._replace(priority=priority, tenant="chat"))
        records.append(call.record)
        call.flight.start(simulation.now)

    for at, end, rate in rates:
        while (at := at + ((item := next(items)).at - last) / rate) < end:
            last = item.at
            simulation.later(at - simulation.now, lambda item=item: send(item))
        last = item.at
    return records


def start_agents(simulation, setup, seed, start, jump):
    """At the jump, new sessions join those at work. Gives the lists of their turns."""
    replays, loops = coding_agents().with_pauses_cut(10).replays(seed), []

    def join(load):
        crowd = Crowd(round(load * setup.capacity), math.inf)
        loops.append(ClosedLoop(simulation, replays, crowd, seed + len(loops)))

    simulation.later(start, lambda: join(USUAL_LOAD))
    simulation.later(jump, lambda: join(PEAK_LOAD - USUAL_LOAD))
    return loops


def run(setup, seed, flood_items=None):
    """The share on target in each phase, and the tokens delivered at the usual load.

    The flood comes first. Requests that are open at the end are given time to finish.
    """
    clients = replace(Clients(setup.ttft_target, TPOT), **setup.clients)
    fleet = [SimulatedServer(setup.spec)] * SERVERS
    simulation = Simulation(load_text(preset_text("default")), fleet, clients, seed)
    start = HEAD_START_SECONDS
    steady = start + setup.phases[0]
    jump = steady + setup.phases[1]
    end = jump + setup.phases[2]
    flood = Flood(
        simulation, flood_items, OPEN_REQUESTS if flood_items else 0, priority=setup.flood_priority
    )
    if setup.generate:
        simulation.dispatcher.admission.expect_priority("teams", 10)
        rates = [
            (start, jump, USUAL_LOAD * setup.capacity),
            (jump, end, PEAK_LOAD * setup.capacity),
        ]
        records = send_at_rates(simulation, setup.generate(Random(f"items {seed}")), rates)
    else:
        loops = start_agents(simulation, setup, seed, start, jump)
    simulation.run_until(end + setup.phases[0] / 2)
    if not setup.generate:
        records = [turn for loop in loops for turn in loop.turns]

    def on_target(began, ended):
        return fmean(
            _is_on_target(r, setup, simulation.now)
            for r in records
            if began <= r.arrived_at < ended
        )

    everyone = [*records, *(call.record for call in flood.calls)]
    delivered = [r for r in everyone if steady <= (r.finished_at or 0) < jump]
    requests = [call.flight.request for call in flood.calls if call.flight.attempts]
    return {
        "shares": [on_target(start, steady), on_target(steady, jump), on_target(jump, end)],
        "output": sum(r.output_tokens for r in delivered),
        "all": sum(r.prompt_tokens + r.output_tokens for r in delivered),
        "cached": sum(r.cached_tokens for r in records) / sum(r.prompt_tokens for r in records),
        "gave_way": fmean([request.gave_way for request in requests] or [0]),
        "refused": sum(bool(record.refusal) for record in everyone),
    }


def _is_on_target(record, setup, now):
    """One that is still open counts if its first token was on time, and it can still be."""
    if record.finished_at is None and not record.refusal and record.ttft is not None:
        is_slow = now - record.first_token_at > TPOT * (record.output_tokens - 1)
        return record.ttft <= setup.ttft_target and not is_slow
    return record.meets(setup.ttft_target, TPOT)


def show(name, flood, alone, beside):
    pairs = [
        *zip(alone["shares"], beside["shares"], strict=True),
        (alone["cached"], beside["cached"]),
    ]
    shares = (f"{100 * a:.1f} → {100 * b:.1f}" for a, b in pairs)
    ratios = (f"{beside[tokens] / alone[tokens]:.2f}" for tokens in ("output", "all"))
    cells = (name, flood, *shares, *ratios, f"{beside['gave_way']:.2f}", str(beside["refused"]))
    print(f"| {' | '.join(cells)} |", flush=True)


def main(seed="11", *names):
    columns = ["Traffic", "Flood", "Start", "Half load", "Jump to 90%", "Cached"]
    columns += ["Output tokens", "All tokens", "Stops", "Refused"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in names or SETUPS | VARIANTS:
        setup, rng = (SETUPS | VARIANTS)[name], Random(f"flood {seed}")
        alone = run(setup, int(seed))
        show(name, "batch", alone, run(setup, int(seed), batch_job(rng)))
        if name in SETUPS:
            show(name, "same shape", alone, run(setup, int(seed), same_shape(setup, rng)))


if __name__ == "__main__":
    main(*sys.argv[1:])
