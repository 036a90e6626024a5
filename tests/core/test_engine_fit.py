"""The costs that a recording gives the simulator, against an engine whose costs are known."""

from random import Random

import pytest

from warmroute.config import load_text
from warmroute.config.loader import preset_text
from warmroute.core.prediction.engine_fit import EngineFit
from warmroute.core.prediction.speeds import model_groups
from warmroute.core.prediction.timing import SEQUENCE_TOKENS, Slowdown, Work
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.spec import EngineSpec
from warmroute.sim.world import Clients
from warmroute.workload.item import Item

# Like vLLM on one core, which carries about 2 of these requests a second.
STEP, PROMPT_TOKEN, PROMPT, ANSWER = 0.055, 1.6e-3, 48, 12


def fitted(rate, sequence):
    rng, at = Random(1), 0.0
    items = [Item(at := at + rng.expovariate(1), [(n, PROMPT)], ANSWER) for n in range(100)]
    spec = EngineSpec(STEP, PROMPT_TOKEN, decode_seconds=sequence, noise=0.1, latency_seconds=0.05)
    simulation = Simulation(
        load_text(preset_text("default")), [SimulatedServer(spec)], Clients(), 1
    )
    simulation.run(items, rate)
    return model_groups(simulation.dispatcher.scheduler.plugins)["base"].engine_fit.costs()


@pytest.mark.parametrize("rate", [1, 2.5, 4], ids=["light", "busy", "saturated"])
@pytest.mark.parametrize("sequence", [0.002, 0.012])
def test_a_step_is_predicted_for_loads_that_were_not_recorded(rate, sequence):
    costs = fitted(rate, sequence)
    for running in (3, 10):
        # To keep so many running, this many prompt tokens must come with each step.
        tokens = running * PROMPT / ANSWER
        each = costs.sequence + (PROMPT + ANSWER / 2) * costs.context_token
        predicted = costs.step + running * each + tokens * costs.prefill_token
        real = STEP + running * sequence + tokens * PROMPT_TOKEN
        assert predicted == pytest.approx(real, rel=0.15)


def test_a_server_that_is_always_full_keeps_a_cost_for_context():
    rng, fit, pace = Random(1), EngineFit(), Slowdown()
    step, context_token, prefill_token, running = 6.5e-3, 44e-9, 26e-6, 200
    for _ in range(300):
        steps, context = rng.randint(50, 300), 400_000 * rng.gauss(1, 0.01)
        tokens = steps * rng.gauss(1500, 300)
        seconds = steps * (step + context * context_token) + tokens * prefill_token
        work = Work(steps, steps * (context + running * SEQUENCE_TOKENS), tokens, 0, 0, 0)
        fit.observe(pace, work, running, seconds * rng.gauss(1, 0.05))
    assert context_token / 2 < fit.costs().context_token < 2 * context_token
