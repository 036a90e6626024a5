from math import ceil
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.config.loader import preset_text
from warmroute.core import Endpoint, Refusal
from warmroute.core.autoscaling import sizing
from warmroute.core.autoscaling.demand import FALL_EVERY, HOLD, Learned
from warmroute.core.autoscaling.sizing import Aim, RequestCost
from warmroute.core.fleet.ranks import with_ranks
from warmroute.core.sync.state_sync import StateSync
from warmroute.testing import Router, endpoint, request

KEY = "base", "both"
STARTUP = 20
# A tenth of a second of a server's time, so 33 requests a second need 4.7 servers at 0.7.
COST = RequestCost(0.06, 0.0, 0.04, 0.01, 0.02, 1000, 100)


class Site(Router):
    def __init__(self, servers=2, cost=COST, roles=(), name="one", utilization=0.7):
        fleet = [endpoint(f"s{n}", models=["base"], adapters=["x"]) for n in range(servers)]
        for server, role in zip(fleet, roles, strict=False):
            server.labels = {"llm-d.ai/role": role}
        super().__init__(preset_text("round-robin"), fleet)
        self.demand, self.second = self.dispatcher.demand, 0
        self.demand.configure(STARTUP, utilization)
        self.learned = {"base": Learned(cost, {})} if cost else {}
        self.sharing = StateSync(name, self.dispatcher, lambda: None)
        self.demand.tick(0, 0, self.learned)

    def run(self, seconds, rate, model="base", tpot=0.0, waiting=0):
        """Gives the series after each second."""
        seen = []
        for _ in range(seconds):
            for _ in range(rate):
                asked = request("Hi", model)
                asked.tpot_target = tpot
                if (call := self.send(asked)).flight.leg:
                    call.finish()
            self.second += 1
            self.demand.tick(self.second, waiting, self.learned)
            seen.append(self.demand.desired())
        return seen

    def settled(self, rate, **more):
        return self.run(4 * STARTUP, rate, **more)[-1][KEY]

    def empty(self):
        for server in list(self.fleet.endpoints.values()):
            self.fleet.remove(server)


@pytest.mark.parametrize("servers", [1, 5, 12])
def test_the_number_does_not_depend_on_the_present_fleet(servers):
    assert Site(servers).settled(33) == 5


def test_the_number_is_of_servers_and_not_of_their_ranks():
    site = Site(servers=0)
    for rank in with_ranks(Endpoint("gpu", "http://gpu:1").server, range(4)).endpoints:
        rank.healthy, rank.models = True, {"base": {}}
        site.fleet.add(rank)
    assert site.run(1, 0)[0][KEY] == 1
    assert site.settled(33) == 2


def test_a_tighter_target_or_a_lower_utilization_needs_more():
    assert Site().settled(33, tpot=0.015) > Site().settled(33, tpot=0.1) == 4
    assert Site(utilization=0.35).settled(33) == 10


def test_an_adapter_counts_for_its_base_model_and_a_made_up_name_for_nothing():
    assert Site().settled(33, model="x") == 5
    assert Site().run(4 * STARTUP, 33, model="made-up")[-1] == {KEY: 0}


def test_it_falls_to_zero_and_refused_requests_raise_it_again():
    site = Site()
    assert site.settled(0) == 0
    site.empty()
    assert site.run(1, 1)[-1] == {KEY: 1}
    assert site.settled(33) == 5


def test_a_router_that_has_never_seen_a_server_asks_for_one():
    site = Site(0)
    assert site.run(STARTUP, 0)[-1:] + site.run(1, 3) == [{("", ""): 0}, {("", ""): 1}]


def test_a_router_that_is_still_finding_its_servers_does_not_shrink_the_fleet():
    site = Site(0)
    assert site.run(1, 0) == [{}]
    servers = [Endpoint(f"s{n}", f"http://s{n}", models={"base": {}}) for n in range(6)]
    for server in servers:
        site.fleet.add(server)
    assert site.run(1, 3) == [{}]
    for server in servers[:2]:
        site.fleet.passed_check(server, 2)
    site.run(1, 0)
    for server in servers[2:]:
        site.fleet.passed_check(server, 3)
    assert site.run(1, 0) == [{KEY: 6}]


def test_each_base_model_is_sized_for_its_own_requests():
    site = Site()
    site.fleet.add(endpoint("other", models=["small"]))
    site.learned["small"] = Learned(COST, {})
    assert site.run(3 * STARTUP, 33, model="small")[-1] == {KEY: 0, ("small", "both"): 5}


def test_what_waits_counts():
    assert Site().settled(33, waiting=100) == 6


def test_a_rising_rate_is_met_before_it_comes():
    site = Site()
    site.settled(33)
    for rate in range(33, 100):
        ahead = site.run(1, rate)[-1][KEY]
    assert ahead > Site().settled(99)


def test_chance_alone_is_no_trend():
    site, rng = Site(), Random(1)
    site.settled(30)
    rates = [sum(rng.random() < 0.03 for _ in range(1000)) for _ in range(200)]
    assert sum(site.run(1, rate)[-1][KEY] for rate in rates) / len(rates) < 5.3


def test_it_starts_from_the_fleet_as_it_is_and_falls_a_step_at_a_time():
    seen = [each[KEY] for each in Site(8).run(3 * STARTUP, 3)]
    assert set(seen[: int(HOLD * STARTUP) - 1]) == {8}
    assert [seen.count(size) for size in range(2, 8)] == [ceil(FALL_EVERY * STARTUP)] * 6
    assert seen[-1] == 1


def test_a_server_stays_if_the_rest_could_not_make_up_for_its_cache():
    warm = COST._replace(cached_seconds=0.2)
    assert (Site(12, warm).settled(33), Site(1, warm).settled(33)) == (6, 5)


def test_each_role_is_sized_for_its_own_work():
    seen = Site(roles=["prefill", "decode"]).run(STARTUP, 33)[-1]
    assert seen == {("base", "prefill"): 3, ("base", "decode"): 2}


def test_without_trusted_speeds_it_goes_by_queues():
    site = Site(4, cost=None)
    calls = [site.send(request("Hi", "base")) for _ in range(80)]
    assert site.settled(1) == 4
    assert site.settled(1, waiting=30) == 6
    for call in calls[20:]:
        call.finish()
    assert site.settled(1) == 2


def test_refusals_grow_a_fleet_that_goes_by_queues():
    site = Site(4, cost=None)
    for _ in range(8):
        site.send(request("Hi", "base"))
    for _ in range(STARTUP):
        site.demand.arrived(asked := request("Hi", "base"))
        site.demand.refused(asked, Refusal(429, "saturated", ""))
        seen = site.run(1, 4)
    assert seen[-1][KEY] in (5, 6)


def test_a_lasting_queue_outranks_speeds_that_say_there_are_enough():
    site = Site(4)
    for _ in range(80):
        site.send(request("Hi", "base"))
    assert site.settled(1) == 1
    seen = site.run(2 * STARTUP, 1, waiting=30)
    assert (seen[STARTUP // 2][KEY], seen[-1][KEY]) == (1, 6)


def test_a_queue_that_is_being_worked_off_adds_no_servers():
    site = Site(4)
    for _ in range(80):
        site.send(request("Hi", "base"))
    site.settled(1)
    site.run(STARTUP - 5, 1, waiting=100)
    assert {each[KEY] for each in site.run(STARTUP // 2, 1, waiting=5)} == {1}


@pytest.mark.parametrize("calm_seconds", [0, STARTUP])
def test_a_step_that_was_learned_under_overload_does_not_inflate_the_number(calm_seconds):
    site = Site(cost=None)
    site.learned = {"base": Learned(COST, {})}
    site.run(calm_seconds, 5, tpot=0.05)
    site.learned = {}
    site.run(1, 33, tpot=0.05, waiting=500)
    site.learned = {"base": Learned(COST._replace(step_seconds=0.035), {})}
    assert site.run(2 * STARTUP, 33, tpot=0.05, waiting=500)[-1][KEY] in (5, 6)


def test_a_few_costly_requests_do_not_grow_the_fleet():
    site = Site()
    site.run(2 * STARTUP, 30)
    site.learned["base"] = Learned(COST._replace(prefill_seconds=0.12), {})
    seen = [each[KEY] for each in site.run(STARTUP, 30)]
    assert (seen[0], seen[-1]) == (5, 7)


def test_routers_count_each_other_s_requests_and_say_the_same():
    one, two = Site(), Site(name="two", cost=None)
    for _ in range(4 * STARTUP):
        one.run(1, 3)
        two.run(1, 30)
        one.sharing.receive(two.sharing.take(), one.second)
        two.sharing.receive(one.sharing.take(), two.second)
        assert one.demand.desired() == two.demand.desired()
    assert two.demand.desired() == {KEY: 5}
    two.sharing.expire(two.second + 10)
    assert two.demand.desired() == {KEY: 1}


def test_the_first_release_can_read_a_message_with_demand():
    class Released(msgspec.Struct, array_like=True):
        version: int
        sender: str
        number: int
        events: list

    message = Site().sharing.take()
    assert b"both" in message
    assert msgspec.msgpack.decode(message, type=Released).version == 1


targets = st.sampled_from([0.0, 1e-6, 0.01, 0.05, 2.0, 1e9])


@settings(derandomize=True)
@given(st.floats(0, 1e4), st.floats(0, 1e4), targets, targets, st.sampled_from([0, 1e3, 1e6]))
def test_more_traffic_never_needs_fewer_servers_and_no_target_needs_endless_ones(
    rate, more, ttft, tpot, cache
):
    fewer, most = (
        sizing.for_decode(each, COST, Aim(ttft, tpot, 0.7), cache) for each in (rate, rate + more)
    )
    assert 0.1 * rate - 1e-6 <= fewer <= most + 1e-6 <= 2 * (rate + more) + 2
