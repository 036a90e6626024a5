"""What the shortcuts in routing and in sharing state save: CPU with each, and without it.

Both sides run in one process, in turns, so that the machine's noise falls on them alike.
"""

import gc
import time
from unittest.mock import patch

from benchmarks import sharing
from benchmarks.scale import decision_microseconds
from warmroute.plugins.default_policy.cost import Costs
from warmroute.plugins.default_policy.tracker import Tracker

TURNS, REQUESTS_A_TURN = 3, 150


def plain_prices(costs, servers, now):
    """What `Costs.prices` stands in for, in a request without an adapter."""
    return [sum(costs.terms(costs.estimator.on(each, now), 0.0).values()) for each in servers]


def deciding_microseconds(servers):
    def turn(prices):
        with patch.object(Costs, "prices", prices):
            return decision_microseconds(servers, 1000, 4 * servers, REQUESTS_A_TURN)

    turns = [(turn(Costs.prices), turn(plain_prices)) for _ in range(TURNS)]
    return map(min, zip(*turns, strict=True))


def recording_microseconds(kind):
    sides, seconds = [sharing.replica("with")[1]], [0.0, 0.0]
    with patch.object(Tracker, "skims_peers", False):
        sides.append(sharing.replica("without")[1])
    for batch, (message, now) in enumerate(sharing.messages(*sharing.KINDS[kind])):
        for place, side in enumerate(sides):
            began = time.process_time()
            side.receive(message, now)
            if batch >= sharing.WARM_UP_BATCHES:
                seconds[place] += time.process_time() - began
    assert not any(side.unreadable for side in sides)
    return [each / (sharing.TIMED_BATCHES * sharing.REQUESTS_A_BATCH) * 1e6 for each in seconds]


def main():
    def show(shortcut, work, figures):
        print(f"| {shortcut} | {work} |", *(f"{each:.0f} |" for each in figures), flush=True)

    gc.disable()  # A serving router all but does so too.
    print("| Shortcut | Work | With, µs | Without, µs |\n|---|---|---|---|")
    for servers in (8, 64):
        show("`Costs.prices`", f"A decision among {servers}", deciding_microseconds(servers))
    for hook, kind in zip(("skim", "follow"), sharing.KINDS, strict=True):
        show(f"`{hook}`", f"Recording a peer's request: {kind}", recording_microseconds(kind))


if __name__ == "__main__":
    main()
