import msgspec

from tests.core.sync.test_sharing import Replica, exchange
from warmroute.core.fleet import drains
from warmroute.core.fleet.drains import Drains
from warmroute.core.sync.messages import Event


class Draining(Replica):
    def __init__(self, name):
        super().__init__(name)
        self.drains = Drains(self.fleet)
        self.sharing.share_drains(self.drains)

    @property
    def serving(self):
        return "".join(sorted(each.name for each in self.fleet.healthy))


def test_a_drain_reaches_every_replica_despite_a_lost_message_or_a_late_start():
    one, two = Draining("1"), Draining("2")
    exchange(one, two)
    one.drains.order("default/a", True, 1000)
    one.sharing.take()
    exchange(one, two)
    late = Draining("3")
    exchange(two, late)
    assert one.serving == two.serving == late.serving == "bcd"
    assert one.sharing.peers["2"].drains == one.drains.orders


def test_an_undo_wins_even_from_a_replica_whose_clock_is_behind():
    one, two = Draining("1"), Draining("2")
    one.drains.order("default/a", True, 1000)
    exchange(one, two)
    two.drains.order("default/a", False, 900)
    exchange(one, two)
    assert one.serving == two.serving == "abcd"


def test_orders_are_sent_only_when_they_are_news():
    one, two = Draining("1"), Draining("2")
    one.drains.order("default/a", True, 1000)
    assert b"default/a" in exchange(one, two)
    assert b"default/a" not in exchange(one, two)


def test_the_first_release_can_read_a_message_with_orders():
    class Released(msgspec.Struct, array_like=True):
        version: int
        sender: str
        number: int
        events: list[Event]

    one = Draining("1")
    one.drains.order("default/a", True, 1000)
    assert msgspec.msgpack.decode(one.sharing.take(), type=Released).version == 1


def test_orders_that_were_undone_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(drains, "MAX_ORDERS", 2)
    one = Draining("1")
    for at, (name, drained) in enumerate([("a", True), ("b", False), ("c", True)], 1):
        one.drains.order(f"default/{name}", drained, at)
    assert set(one.drains.orders) == {"default/a", "default/c"}
