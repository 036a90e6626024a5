from collections.abc import Sequence

from warmroute.core import Cycle, ProfileHandler, Wiring


class SingleProfile(ProfileHandler, type="single-profile-handler"):
    """Run the only profile."""

    def setup(self, wiring: Wiring) -> None:
        if len(wiring.profiles) != 1:
            raise ValueError(f"runs exactly one profile, but there are {len(wiring.profiles)}")
        self._profiles = wiring.profiles

    def next_profiles(self, cycle: Cycle) -> Sequence[str]:
        return () if cycle.results else self._profiles

    def primary(self, cycle: Cycle) -> str:
        return self._profiles[0]
