"""A team beside one whose requests fail, against the same run without that one. Simulated."""

from functools import partial
from itertools import accumulate
from random import Random

import pytest

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.sim.call import Call
from warmroute.sim.faults import InjectedFault, Kind
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import BASE_MODEL, Clients
from warmroute.workload.item import Item

SECONDS, TTFT_TARGET, TPOT_TARGET = 6, 0.5, 0.05


class Doomed(Call):
    """Whichever server gets it answers 500."""

    def send(self, leg):
        faults = self.world.faults
        self.world.faults = {leg.endpoint: InjectedFault(Kind.INTERNAL)} | faults
        super().send(leg)
        self.world.faults = faults


def good_team_beside(bad_rate, servers, rate, prompt_tokens, output_tokens, adapter="", faults=()):
    """Gives the good team's lost requests, and its share on target."""
    config, clients = load_text(preset_text("default")), Clients(TTFT_TARGET, TPOT_TARGET)
    world = Simulation(config, [SimulatedServer()] * servers, clients, 1, faults=faults)
    next(iter(world.engines)).models = {BASE_MODEL: {}, "sql": {"parent": BASE_MODEL}}
    rng, good = Random(1), []

    def send(kind, team, item):
        call = kind(world, item)
        call.flight.request.team = team
        good.extend([call.flight] * (team == "good"))
        call.flight.start(world.now)

    for number, at in enumerate(accumulate(rng.expovariate(rate) for _ in range(rate * SECONDS))):
        item = Item(at, ((number, prompt_tokens),), output_tokens)
        world.later(at, partial(send, Call, "good", item))
    for number in range(bad_rate * SECONDS):
        item = Item(0, ((-1, 16),), 16, adapter)
        world.later(1 + number / bad_rate, partial(send, Doomed, "bad", item))
    world.run_until(SECONDS + 20)
    assert not any(ejection.mistaken for ejection in world.ejections)
    results = [flight.result(world.now) for flight in good]
    on_target = sum(result.verdict == "met" for result in results) / len(results)
    return sum(not result.answered for result in results), on_target


CASES = {
    "its requests draw 500, and then a server dies": (
        10,
        {
            "servers": 3,
            "rate": 10,
            "prompt_tokens": 200,
            "output_tokens": 600,
            "faults": [InjectedFault(Kind.DEATH, starts_at=4)],
        },
    ),
    "its adapter is on one of two servers, and draws 500": (
        20,
        {"servers": 2, "rate": 14, "prompt_tokens": 1000, "output_tokens": 50, "adapter": "sql"},
    ),
}


@pytest.mark.parametrize(("bad_rate", "setup"), CASES.values(), ids=CASES)
def test_the_other_team_loses_no_request_and_at_most_a_point_on_target(bad_rate, setup):
    _, alone = good_team_beside(0, **setup)
    lost, beside = good_team_beside(bad_rate, **setup)
    assert lost == 0 and beside >= alone - 0.01 and alone > 0.9
