"""`warmroute_desired_replicas` with the real policy, against simulated agents."""

import pytest

from warmroute.config.loader import load_text, preset_text
from warmroute.core.autoscaling.demand import TICK_SECONDS
from warmroute.core.autoscaling.request_costs import trusted_costs
from warmroute.sim import profiles
from warmroute.sim.closed_loop import ClosedLoop, Crowd
from warmroute.sim.simulation import SimulatedServer, Simulation
from warmroute.sim.world import Clients
from warmroute.workload.agents import FIRST_OWN_RUN, Agents, Session, Turn
from warmroute.workload.item import Item


def desired_for(agents, tokens, pause, servers, seconds=300):
    """After each tick. A server's cache holds 434,176 tokens."""
    fleet = [SimulatedServer(profiles.load("llama8b-h100"))] * servers
    world = Simulation(load_text(preset_text("default")), fleet, Clients(5, 0.05), 1)
    for endpoint in world.engines:
        endpoint.models = {"base": {"max_model_len": 262_144}}
    dispatcher, seen = world.dispatcher, []
    dispatcher.demand.configure(60, 0.7)

    def tick():
        admission, learned = dispatcher.admission, trusted_costs(dispatcher.scheduler.plugins)
        paused = admission.paused_by_group()
        dispatcher.demand.tick(world.now, admission.waiting, learned, paused_by_group=paused)
        seen.extend(dispatcher.demand.desired().values())
        world.later(TICK_SECONDS, tick)

    world.later(TICK_SECONDS, tick)
    prompts = ([(0, 10_000), (FIRST_OWN_RUN, tokens + 200 * n)] for n in range(100))
    session = Session([Turn(pause, Item(0, prompt, 100)) for prompt in prompts])
    ClosedLoop(world, Agents([session]).replays(1), Crowd(agents, seconds), 1).run()
    return seen


def test_four_large_agents_never_need_more_than_four_servers():
    seen = desired_for(4, tokens=190_000, pause=3, servers=2)
    assert 2 <= seen[-1] <= max(seen) <= 4


@pytest.mark.parametrize("servers", [2, 5])
def test_the_number_is_that_of_the_caches_that_hold_them_whatever_the_fleet(servers):
    assert desired_for(10, tokens=100_000, pause=10, servers=servers)[-1] in (3, 4)
