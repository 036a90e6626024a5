import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import odd_peer
from tests.harness import config
from warmroute.config.loader import preset_text
from warmroute.core import Outcome, Plugin, Refusal, Usage
from warmroute.core.api.faults import Fault
from warmroute.core.sync.state_sync import StateSync
from warmroute.plugins.prefix.approx import ApproxPrefixCache
from warmroute.testing import Call, Router, endpoint, request

SECRET = "The launch code is 1234. " * 100


class Replica(Router):
    def __init__(self, name, text=None):
        idle = {"models": ["base"], "adapters": ["x", "y"], "max_adapters": 2}
        fleet = [endpoint(n, **idle) for n in "abcd"]
        super().__init__(text or preset_text("default"), fleet, seed=ord(name))
        self.sharing = StateSync(name, self.dispatcher, lambda: None)

    @property
    def load(self):
        return {e.name: e.in_flight for e in self.fleet.endpoints.values() if e.in_flight}


def exchange(*replicas):
    """Until all is said. Gives everything that was."""
    said = b""
    for _ in range(8):
        for sender in replicas:
            said += (message := sender.sharing.take())
            for receiver in replicas:
                receiver.sharing.receive(message, receiver.now)
    return said


def test_a_peer_s_load_prefixes_and_adapters_count_as_ours_and_no_text_leaves():
    one, two = Replica("1"), Replica("2")
    exchange(one, two)
    calls = [one.send(SECRET), one.send(request("Hi", "x", {"authorization": "launch key"}))]
    one.send(request("Hi", "launch model")).finish()
    assert b"launch" not in exchange(one, two)
    assert two.load == one.load != {}
    for call in calls:
        call.finish(Usage(600, 10, 0))
    exchange(one, two)
    assert not two.load
    assert two.send(SECRET + "Go on.").endpoint == calls[0].endpoint
    assert two.send(request("Other", "x")).endpoint == calls[1].endpoint


def test_a_request_that_never_ran_is_taken_back_everywhere():
    one, two = Replica("1"), Replica("2")
    exchange(one, two)
    one.dispatcher.retries = 0
    one.send(SECRET).flight.fault(Fault.UNREACHABLE, Refusal(502, "", ""), 0)
    exchange(one, two)
    (index,) = (p.index for p in two.dispatcher.scheduler.plugins if hasattr(p, "index"))
    assert not any(map(index.blocks, two.fleet.endpoints.values()))


def test_a_new_replica_warms_up_from_the_others():
    one, late = Replica("1"), Replica("2")
    homes = {n: one.send(f"{n} {SECRET}").finish().endpoint for n in range(12)}
    adapter = one.send(request("Hi", "y")).finish().endpoint
    one.send("Still open").first_token()
    for _ in range(20):
        one.sharing.take()
    (sibling := Replica("3")).sharing.take()
    exchange(sibling, late)  # It is heard first, and knows nothing.
    exchange(one, late)
    assert late.load == one.load != {}
    assert {n: late.send(f"{n} {SECRET}").finish().endpoint for n in homes} == homes
    assert late.send(request("Other", "y")).endpoint == adapter


def test_a_dead_peer_s_load_expires():
    one, two = Replica("1"), Replica("2")
    one.send(SECRET)
    exchange(one, two)
    assert (two.sharing.expire(2.9), len(two.load)) == ([], 1)
    assert (two.sharing.expire(3.1), two.load) == (["1"], {})


def test_session_pins_are_shared():
    text = config(("session-affinity-scorer", {"strategy": "session_id"}))
    one, two = Replica("1", text), Replica("2", text)
    exchange(one, two)
    asks = [request(headers={"x-session-id": f"launch {n}"}) for n in range(10)]
    homes = [one.send(ask).endpoint for ask in asks]
    assert b"launch" not in exchange(one, two)
    assert [two.send(ask).endpoint for ask in asks] == homes


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["send", "first", "finish", "tell", "lose", "twice"]), st.booleans()
        )
    )
)
def test_counts_agree_again_whatever_was_lost_or_repeated(steps):
    replicas, calls = [Replica("1"), Replica("2")], []
    for action, second in steps:
        me, other = replicas[second], replicas[not second]
        if action == "send":
            calls.append(me.send(request(SECRET, "x", stream=True)))
        elif action == "first" and calls:
            calls[-1].first_token()
        elif action == "finish" and calls:
            calls.pop(0).finish()
        elif action in ("tell", "lose", "twice"):
            message = me.sharing.take()
            for _ in range(("lose", "tell", "twice").index(action)):
                other.sharing.receive(message, 0)
    exchange(*replicas)
    assert replicas[0].load == replicas[1].load
    assert sum(replicas[0].load.values()) == len(calls)


def test_a_message_that_cannot_be_read_is_counted_and_changes_nothing():
    one, two = Replica("1"), Replica("2")
    one.send(SECRET)
    _, *rest = good = msgspec.msgpack.decode(one.sharing.take())
    good[3][0][11]["approx-prefix-cache-producer"] = [b"odd"]
    for message in (b"", b"\xc1", *map(msgspec.msgpack.encode, ([2, *rest], good))):
        two.sharing.receive(message, 0)
    assert (two.sharing.unreadable, two.load) == (4, {})


def plugin(replica, name):
    return next(each for each in replica.dispatcher.scheduler.plugins if each.name == name)


def with_messages(edit, sender, receiver):
    message = msgspec.msgpack.decode(sender.sharing.take())
    for event in message[3]:
        edit(event)
    receiver.sharing.receive(msgspec.msgpack.encode(message), receiver.now)


class Witness(Plugin, type="witness-of-peers"):
    sees_peers = True

    def setup(self, wiring):
        self.seen, self._prefix = [], wiring.plugin(ApproxPrefixCache)

    def share(self, leg):
        return "a note"

    def adopt(self, leg, data):
        self.seen.append(data)

    def on_finish(self, leg):
        self.seen.append((leg.outcome, self._prefix.cached_tokens(leg.cycle).get(leg.endpoint)))


def test_a_plugin_that_does_not_skim_sees_even_a_brief_request_and_its_match():
    text = config("risk-picker", "witness-of-peers")
    one, two = Replica("1", text), Replica("2", text)
    exchange(one, two)
    for _ in range(2):
        one.send("x" * 2560).finish()
    exchange(one, two)
    seen = plugin(two, "witness-of-peers").seen
    assert seen == ["a note", (Outcome.DONE, None), "a note", (Outcome.DONE, 640)]


def test_a_plugin_that_does_not_skim_sees_all_of_a_busy_peer_s_requests():
    one, two, calls = busy_pair(config("risk-picker", "witness-of-peers"))
    exchange(one, two)
    assert plugin(two, "witness-of-peers").seen == ["a note"] * len(calls)


@pytest.mark.parametrize("is_brief", [True, False])
def test_a_request_leaves_the_same_traces_whether_it_is_skimmed_or_replayed(is_brief):
    one, two = Replica("1"), Replica("2")
    exchange(one, two)
    call = one.send(SECRET)
    if not is_brief:
        exchange(one, two)
    call.finish()
    exchange(one, two)
    ours, theirs = (each.fleet.endpoints[f"default/{call.endpoint}"] for each in (two, one))
    assert (ours.health.answers, ours.in_flight) == (1, 0)
    paused = plugin(two, "speed-producer").server(ours).prefill_seconds
    assert paused == plugin(one, "speed-producer").server(theirs).prefill_seconds > 0
    assert two.send(SECRET).endpoint == call.endpoint


def busy_pair(text=None, prompts=5):
    """The first has sent 60 requests, of which the second has yet to hear."""
    one, two = Replica("1", text), Replica("2", text)
    exchange(one, two)
    one.dispatcher.retries = 0
    return one, two, [one.send(request(f"{n % prompts} {SECRET}", stream=True)) for n in range(60)]


def picture(replica):
    servers = map(plugin(replica, "speed-producer").server, replica.fleet.endpoints.values())
    index = plugin(replica, "approx-prefix-cache-producer").index
    tokens = plugin(replica, "inflight-load-producer").tokens
    return [
        (s.free_at, s.context, s.pending_prefill, index.blocks(s.endpoint), tokens.get(s.endpoint))
        for s in servers
    ]


WITH_TOKEN_LOAD = config("risk-picker", "inflight-load-producer")


def test_a_busy_peer_s_requests_give_the_picture_that_it_has_itself_and_a_few_are_samples():
    one, two, calls = busy_pair(WITH_TOKEN_LOAD)
    for step in (lambda call: None, Call.first_token, Call.finish):
        for call in calls[:20]:
            step(call)
        exchange(one, two)
        assert picture(two) == picture(one)
    placed = [p for s in plugin(two, "speed-producer").servers.values() for p in s.placed]
    assert len(placed) == 40
    assert 0 < sum(p.totals is not None for p in placed) < 10


def test_a_busy_peer_s_requests_that_never_ran_are_taken_back():
    one, two, calls = busy_pair(WITH_TOKEN_LOAD, prompts=60)
    exchange(one, two)
    for call in reversed(calls):
        call.flight.fault(Fault.UNREACHABLE, Refusal(502, "", ""), 0)
    exchange(one, two)
    assert [blocks for *_, blocks, _ in picture(two)] == [0] * 4


@pytest.mark.parametrize("told", [[9, 1, math.nan, 1.0], [9, 10, 0.1, 0.1], [9.5, 1, 0, 0], "a"])
def test_an_estimate_that_cannot_be_true_is_refused(told):
    one, two, _ = busy_pair()
    with_messages(lambda sent: sent[11].update({"speed-producer": told}), one, two)
    assert two.sharing.unreadable == 1
    assert all(math.isfinite(s.free_at) for s in plugin(two, "speed-producer").servers.values())


def test_a_busy_peer_that_tells_no_estimate_still_counts():
    one, two, _ = busy_pair(WITH_TOKEN_LOAD)
    with_messages(lambda sent: sent[11].pop("speed-producer"), one, two)
    assert picture(two) == picture(one)


IMPOSSIBLE = {  # The place in the conversation, and what stands there
    "a prompt of 1e308 tokens": ((0, 3, 3, 11, "token-producer"), 1e308),
    "a team's use of 1e308 tokens": ((0, 8, "search", 1), 1e308),
    "a stream of -1 events": ((2, 3, 1, 4), -1),
}


@pytest.mark.parametrize("edit", IMPOSSIBLE.values(), ids=IMPOSSIBLE)
def test_a_peer_s_impossible_number_breaks_no_later_request(edit):
    assert edit[0] in odd_peer.PLACES
    odd_peer.survives(odd_peer.edited([edit]))


def test_a_request_that_only_the_peer_takes_for_a_base_model_s_is_followed():
    model_of_a_plain_request = (0, 3, 2, 5)
    odd_peer.survives(odd_peer.edited([(model_of_a_plain_request, "x")]))
