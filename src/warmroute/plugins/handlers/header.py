from collections.abc import Sequence

from pydantic import Field

from warmroute.core import Cycle, Parameters, ProfileHandler, Refusal, Wiring


class Header(ProfileHandler, type="header-profile-handler"):
    """Run the profile that a request header names. A sole profile always runs."""

    class Params(Parameters):
        header_name: str = Field("EPP-Profile", min_length=1, description="The header.")
        default_profile: str = Field("decode", description="For requests without it.")

    params: Params

    def setup(self, wiring: Wiring) -> None:
        self._profiles = wiring.profiles
        if len(self._profiles) > 1 and self.params.default_profile not in self._profiles:
            wiring.warn("defaultProfile is not a profile, so requests without the header will fail")

    def next_profiles(self, cycle: Cycle) -> Sequence[str]:
        return () if cycle.results else (self.primary(cycle),)

    def primary(self, cycle: Cycle) -> str:
        if len(self._profiles) == 1:
            return self._profiles[0]
        name = cycle.request.header(self.params.header_name) or self.params.default_profile
        if name not in self._profiles:
            message = f"{self.params.header_name} must be one of: {', '.join(self._profiles)}."
            raise Refusal(429, "unknown_profile", message, "rejected-saturated")
        return name
