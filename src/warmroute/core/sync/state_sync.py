"""Routers exchange their ledgers' events, and so route as one.

A peer's request becomes a leg in our ledger, marked `remote`, which plugins see like any other.
Messages may be lost: a gap in a peer's numbers makes us drop its legs and ask for them again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, repeat
from math import inf
from typing import Any

import msgspec

from warmroute.core.api.faults import Fault
from warmroute.core.api.health_state import ANYONE, Party
from warmroute.core.api.parameters import Parameters
from warmroute.core.api.plugin import Plugin
from warmroute.core.api.records import Cycle, Endpoint, Leg, Outcome
from warmroute.core.api.request import Request
from warmroute.core.fleet.drains import Drains, Order
from warmroute.core.fleet.ledger import Ledger
from warmroute.core.fleet.parties import party_of
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.core.sync.messages import (
    VERSION,
    Ask,
    Event,
    Finished,
    FirstToken,
    Message,
    Sent,
    Warm,
)

HEARTBEAT_SECONDS, SILENCE_SECONDS = 0.5, 3.0
MAX_PEERS, MAX_LEGS_A_PEER = 1024, 100_000
# A message with more events than this comes from a busy peer. Only this share of its plain
# requests then goes through all hooks, which is enough for the plugins to learn from.
# docs/benchmarks.md shows what `follow` saves on the rest, and `skim` on brief requests.
BUSY_EVENTS, REPLAYED_SHARE = 12, 1 / 16
# Reading a member of an enum takes as long as a call.
_DONE = Outcome.DONE


@dataclass(slots=True)
class _Peer:
    heard_at: float
    number: int
    legs: dict[int, tuple[Leg, bool]] = field(default_factory=dict)
    # As it last told them, which confirms that it obeys them.
    drains: dict[str, Order] = field(default_factory=dict)


class StateSync(Plugin):
    def __init__(self, name: str, dispatcher: Dispatcher, wake: Callable[[], None]) -> None:
        """`name` is unique to this process. `wake` is called when there is something to `take`."""
        super().__init__(name, Parameters())
        self.peers: dict[str, _Peer] = {}
        self.unreadable = 0
        # A new peer is asked what is warm if it has sent more messages than the last one asked.
        # The older a peer, the more it knows; one that started along with us knows nothing.
        self.warm_above = 0
        # When a peer last told us what is warm on some server.
        self.warmed_at = -inf
        self._dispatcher, self._wake = dispatcher, wake
        self._ledger = Ledger()
        self.follow_config()
        self._open: dict[Leg, Sent] = {}
        self._pending: list[Event] = []
        self._warming: dict[str, Iterator[str]] = {}
        self._message_numbers = count()
        # Legs are numbered from 0. Those from `_legs_told` on are still in `_pending`.
        self._legs_sent = self._legs_told = 0
        self._decode = msgspec.msgpack.Decoder(Message).decode
        self._blames: list[tuple[str, str, bool]] = []
        self._blamed_for: list[Party] = []
        self._drains: Drains | None = None
        self._drains_due: dict[str, Order] = {}
        self._limits = dispatcher.team_limits
        self._limits.on_news = wake
        dispatcher.ledger.listen(self)
        dispatcher.fleet.health.on_blame = self._tell_blame

    def share_drains(self, drains: Drains) -> None:
        self._drains = drains
        drains.on_change.append(self._tell_drains)

    def follow_config(self) -> None:
        self._plugins = {p.name: p for p in self._dispatcher.scheduler.plugins if p.sees_peers}
        self._sharers = [p for p in self._plugins.values() if type(p).share is not Plugin.share]
        self._ledger.use(list(self._plugins.values()))
        self._adopters, self._skimmers = self._overriding("adopt"), self._overriding("skim")
        self._followers = self._overriding("follow")
        self._skims = all(plugin.skims_peers for plugin in self._plugins.values())
        # What a peer must have shared for that. One with another config may not have.
        self._needed = self._skimmers.keys() | self._followers.keys()

    def _overriding(self, hook: str) -> dict[str, Callable[[Any, Any], None]]:
        return {
            name: getattr(plugin, hook)
            for name, plugin in self._plugins.items()
            if getattr(type(plugin), hook) is not getattr(Plugin, hook)
        }

    @property
    def has_news(self) -> bool:
        due = self._pending, self._warming, self._blames, self._drains_due
        return any(due) or bool(self._limits.news)

    @property
    def backlog(self) -> int:
        return len(self._pending)

    def take(self) -> bytes:
        """The next message for all peers. One without events is a heartbeat."""
        events, self._pending, self._legs_told = self._pending, [], self._legs_sent
        # One server's worth at a time, which keeps messages small and the loop free.
        for peer, names in list(self._warming.items())[:1]:
            if endpoint := self._dispatcher.fleet.endpoints.get(name := next(names, "")):
                found = ((key, p.snapshot(endpoint)) for key, p in self._plugins.items())
                events.append(Warm(peer, name, {key: data for key, data in found if data}))
            elif not name:
                del self._warming[peer]
        blames, self._blames = self._blames, []
        drains, self._drains_due = self._drains_due, {}
        message = Message(VERSION, self.name, next(self._message_numbers), events, blames, drains)
        message.blamed_for, self._blamed_for = self._blamed_for, []
        message.teams = self._limits.take()
        message.demand, self._dispatcher.demand.report = self._dispatcher.demand.report, None
        return msgspec.msgpack.encode(message)

    def receive(self, data: bytes, now: float) -> None:
        try:
            message = self._decode(data)
            if message.version != VERSION:
                raise ValueError
            if peer := self._peer(message, now):
                self._apply(message, peer, now)
                parties = chain(message.blamed_for, repeat(ANYONE))  # Older releases name none.
                for blame in message.blames:
                    self._hear_blame(*blame, next(parties), now)
                self._limits.hear(message.sender, message.teams, now)
                if message.demand:
                    self._dispatcher.demand.hear(message.sender, message.demand)
                if message.drains and self._drains:
                    peer.drains = message.drains
                    self._drains.merge(message.drains)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            self.unreadable += 1

    def expire(self, now: float) -> list[str]:
        """Forget the load of peers that have fallen silent, and name them."""
        silent = [name for name, p in self.peers.items() if now - p.heard_at > SILENCE_SECONDS]
        for name in silent:
            self._drop_legs(self.peers.pop(name), now)
            self._dispatcher.demand.forget(name)
            self._limits.forget(name)
        return silent

    # Our own ledger's events

    def on_send(self, leg: Leg) -> None:
        cycle, request = leg.cycle, leg.cycle.request
        if request.runs_model:
            name = request.adapter or request.model
            self._open[leg] = sent = Sent(
                self._legs_sent,
                leg.endpoint.id,
                leg.stage,
                cycle.prefill.id if cycle.prefill else "",
                # Only a name that a server lists: clients can put anything here.
                name if self._dispatcher.fleet.lists(name) else "",
                request.stream,
                request.generates,
                request.ttft_target,
                request.tpot_target,
                cycle.now - request.arrived_at,
                {plugin.name: plugin.share(leg) for plugin in self._sharers},
                plain=leg.stage == "decode" and not (cycle.prefill or request.adapter),
                team=request.team,
                size=request.size,
                priority=request.priority,
                is_background=request.is_background,
            )
            self._legs_sent += 1
            self._say(sent)

    def on_first_token(self, leg: Leg) -> None:
        if sent := self._open.get(leg):
            self._say(FirstToken(sent.number))

    def on_finish(self, leg: Leg) -> None:
        if (sent := self._open.pop(leg, None)) and leg.outcome:
            if sent.number >= self._legs_told and leg.outcome is _DONE:
                sent.brief = sent.plain
            self._say(Finished(sent.number, leg.outcome, leg.usage, leg.progress.events))

    def _tell_blame(self, endpoint: Endpoint, fault: Fault, certain: bool, party: Party) -> None:
        self._blamed_for.append(party)
        self._blames.append((endpoint.id, fault.label, certain))
        self._wake()

    def _tell_drains(self) -> None:
        if self._drains and self._drains.orders:
            self._drains_due = self._drains.orders
            self._wake()

    def _say(self, event: Event) -> None:
        if not self._pending:
            self._wake()
        self._pending.append(event)

    # Peers' events

    def _peer(self, message: Message, now: float) -> _Peer | None:
        peer = self.peers.get(message.sender)
        if peer is None:
            if message.sender == self.name or len(self.peers) >= MAX_PEERS:
                return None
            peer = self.peers[message.sender] = _Peer(now, -2)
        elif message.number <= peer.number:  # It came by two ways.
            return None
        if message.number != peer.number + 1:
            self._drop_legs(peer, now)
            self._limits.forget(message.sender)
            if warm := peer.number < 0 and message.number > self.warm_above:
                self.warm_above = message.number
            self._say(Ask(message.sender, warm))
        peer.heard_at, peer.number = now, message.number
        return peer

    def _apply(self, message: Message, peer: _Peer, now: float) -> None:
        legs, ledger, fleet = peer.legs, self._ledger, self._dispatcher.fleet
        is_busy, chance = len(message.events) > BUSY_EVENTS, self._dispatcher.rng.random
        for event in message.events:
            if type(event) is Sent:
                endpoint = fleet.endpoints.get(event.endpoint)
                if endpoint is None or event.number in legs:
                    continue
                is_light = event.plain and self._skims and event.data.keys() >= self._needed
                if is_light and event.brief:
                    for name, skim in self._skimmers.items():
                        skim(endpoint, event.data[name])
                    fleet.health.answered(endpoint, now, (event.team, ""))
                elif len(legs) < MAX_LEGS_A_PEER:
                    is_light = is_light and is_busy and chance() > REPLAYED_SHARE
                    self._begin(event, endpoint, peer, now, is_light)
            elif type(event) is Finished:
                if found := legs.pop(event.number, None):
                    (leg, late), done = found, event.outcome is _DONE
                    leg.progress = event
                    outcome = Outcome.CANCELLED if late and done else event.outcome
                    ledger.finished(leg, now, outcome, event.usage)
                    if done:
                        fleet.health.answered(leg.endpoint, now, party_of(leg.cycle.request))
            elif type(event) is FirstToken:
                if found := legs.get(event.number):
                    ledger.first_token(found[0], now)
            elif type(event) is Ask and event.peer == self.name:
                self._answer(message.sender, event.warm)
                self._limits.tell_all(now)
            elif type(event) is Warm and event.peer == self.name:
                self.warmed_at = now
                self._warm(event)

    def _warm(self, event: Warm) -> None:
        if endpoint := self._dispatcher.fleet.endpoints.get(event.endpoint):
            for name in event.data.keys() & self._plugins.keys():
                self._plugins[name].restore(endpoint, event.data[name])

    def _hear_blame(
        self, endpoint_id: str, label: str, certain: bool, party: Party, now: float
    ) -> None:
        """A later release may know faults that this one does not."""
        fleet, fault = self._dispatcher.fleet, Fault.__members__.get(label.upper(), Fault.BROKEN)
        if endpoint := fleet.endpoints.get(endpoint_id):
            fleet.health.weigh(endpoint, fault, certain, now, party)

    def _begin(
        self, event: Sent, endpoint: Endpoint, peer: _Peer, now: float, is_light: bool
    ) -> None:
        fleet, request = self._dispatcher.fleet, Request("", event.model, (), event.stream)
        fleet.resolve(request)
        request.team, request.size = event.team, event.size
        request.generates, request.arrived_at = event.generates, now - event.waited
        request.ttft_target, request.tpot_target = event.ttft_target, event.tpot_target
        request.priority, request.is_background = event.priority, event.is_background
        cycle = Cycle(request, (endpoint,), now, self._dispatcher.rng)
        if event.prefill:
            cycle.prefill = fleet.endpoints.get(event.prefill)
        leg = Leg(cycle, "", endpoint, event.stage)
        leg.remote = True
        # The peer may not have learned yet that the name is an adapter's.
        if is_light and not request.adapter:
            peer.legs[event.number] = leg, event.late
            self._ledger.followed(leg)
            for name, follow in self._followers.items():
                follow(leg, event.data[name])
            return
        for name, data in event.data.items():
            if adopt := self._adopters.get(name):
                adopt(leg, data)
        peer.legs[event.number] = leg, event.late
        self._ledger.sent(leg)
        request.forget_prompt()

    def _answer(self, asker: str, warm: bool) -> None:
        self._tell_drains()
        for leg, sent in self._open.items():
            self._say(msgspec.structs.replace(sent, late=True))
            if leg.first_token_at is not None:
                self._say(FirstToken(sent.number))
        if warm:
            self._warming[asker] = iter(list(self._dispatcher.fleet.endpoints))
            self._wake()

    def _drop_legs(self, peer: _Peer, now: float) -> None:
        while peer.legs:
            self._ledger.finished(peer.legs.popitem()[1][0], now, Outcome.CANCELLED)
