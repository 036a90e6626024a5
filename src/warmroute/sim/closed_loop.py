"""A fixed number of agents at work. A slow answer delays the turn that follows it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random

from warmroute.report.stats import Record
from warmroute.sim.call import Call
from warmroute.sim.simulation import Simulation
from warmroute.workload import generated
from warmroute.workload.agents import (
    FIRST_RETRY_SECONDS,
    PATIENCE_SECONDS,
    RAMP_SECONDS,
    RETRIES,
    Session,
)
from warmroute.workload.item import Item


@dataclass(frozen=True)
class Crowd:
    """Who uses the fleet, and for how long."""

    sessions: int
    seconds: float
    # Without ids, the router has only the prompts to go by.
    sends_ids: bool = True
    # Short chats beside the agents. They come whatever the fleet does, and are not sent again.
    chats_per_second: float = 0.0
    # A client hangs up if no token has come in this many seconds.
    patience: float = PATIENCE_SECONDS


class ClosedLoop:
    """`turns` and `chats` get a record for each request sent, also if it is still under way."""

    def __init__(
        self, simulation: Simulation, replays: Iterator[Session], crowd: Crowd, seed: int
    ) -> None:
        self.turns: list[Record] = []
        self.chats: list[Record] = []
        self.simulation, self._replays, self.crowd = simulation, replays, crowd
        rng = Random(f"crowd {seed}")
        for _ in range(crowd.sessions):
            simulation.later(rng.random() * min(RAMP_SECONDS, crowd.seconds), self._start_session)
        if crowd.chats_per_second:
            self._await_chat(generated.chat(rng))

    def run(self, adapters: Iterable[str] = ()) -> None:
        self.simulation.run_until(self.crowd.seconds, adapters)

    def _start_session(self) -> None:
        self._go_on(next(self._replays), 0, self._start_session)

    def _go_on(self, session: Session, place: int, on_done: Callable[[], None]) -> None:
        """Runs the sub-agents before the turn at `place`, then that turn and all later ones."""
        if place == len(session.turns):
            on_done()
            return
        turn = session.turns[place]
        send = partial(self._send_turn, session, place, on_done)
        unfinished = len(turn.sub_agents)

        def sub_agent_done() -> None:
            nonlocal unfinished
            unfinished -= 1
            if not unfinished:
                self.simulation.later(turn.pause, send)

        for sub_agent in turn.sub_agents:
            self._go_on(sub_agent, 0, sub_agent_done)
        if not turn.sub_agents:
            self.simulation.later(turn.pause, send)

    def _send_turn(
        self, session: Session, place: int, on_done: Callable[[], None], retries: int = 0
    ) -> None:
        def ended() -> None:
            if record.finished_at is not None:
                self._go_on(session, place + 1, on_done)
            elif retries < RETRIES:
                again = partial(self._send_turn, session, place, on_done, retries + 1)
                self.simulation.later(FIRST_RETRY_SECONDS * 2**retries, again)
            else:
                on_done()

        name = session.name if self.crowd.sends_ids else ""
        record = self._send(session.turns[place].item, name, ended)
        self.turns.append(record)

    def _await_chat(self, chats: Iterator[Item]) -> None:
        item = next(chats)

        def send() -> None:
            self.chats.append(self._send(item))
            self._await_chat(chats)

        self.simulation.later(item.at / self.crowd.chats_per_second - self.simulation.now, send)

    def _send(
        self, item: Item, session: str = "", on_end: Callable[[], None] | None = None
    ) -> Record:
        def ended() -> None:
            call.record.ended_at = self.simulation.now
            if on_end:
                on_end()

        call = Call(self.simulation, item, session)
        call.on_end = ended
        self.simulation.later(self.crowd.patience, call.give_up_if_silent)
        call.flight.start(self.simulation.now)
        return call.record
