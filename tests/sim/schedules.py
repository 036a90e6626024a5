"""Random outages for the seeded runs, in virtual time and over HTTP."""

from itertools import cycle

from warmroute.sim.faults import MIDWAY, WHOLE_SERVER, InjectedFault, Kind


def random_faults(rng, servers):
    """Without end: every kind once in each round, each on one of `servers`."""
    for kinds in cycle([list(Kind)]):
        rng.shuffle(kinds)
        for kind in kinds:
            share = 1.0 if kind in WHOLE_SERVER else rng.choice([1.0, 1.0, 0.5, 0.1])
            after = rng.randint(1, 12) if kind in MIDWAY else 0
            yield InjectedFault(kind, rng.choice(servers), share, after_tokens=after)
