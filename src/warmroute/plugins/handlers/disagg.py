import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from warmroute.core import Cycle, Endpoint, Parameters, ProfileHandler, Wiring
from warmroute.plugins.deciders.base import Decider
from warmroute.plugins.filters.role import Decode


class Profiles(Parameters):
    decode: str = Field("decode", description="Its pick answers the client.")
    prefill: str = Field("prefill", description="Skipped if there is no such profile.")
    encode: str = Field("encode", description="Likewise. All its picks are used.")


class Deciders(Parameters):
    prefill: str = Field("", description="Without one: never, or under prefill-first always.")
    encode: str = Field("", description="Without one: never.")


def _order(given: object) -> object:
    stage = re.sub("[-_]|first", "", str(given).lower())
    return f"{stage}-first" if stage in ("decode", "prefill") else given


class Disagg(ProfileHandler, type="disagg-profile-handler"):
    """Pick servers for decode, encode and prefill. A helper that cannot be found is left out."""

    class Params(Parameters):
        profiles: Profiles = Field(default_factory=Profiles)
        deciders: Deciders = Field(default_factory=Deciders)
        stage_order: Annotated[
            Literal["decode-first", "prefill-first"], BeforeValidator(_order)
        ] = Field("decode-first", description="The order of picking, not of execution.")
        primary_port: int = Field(
            0, ge=0, le=65535, description="If set, as in data-parallel-profile-handler."
        )

    params: Params

    def setup(self, wiring: Wiring) -> None:
        names, order = self.params.profiles, ["decode", "encode", "prefill"]
        if self.params.stage_order == "prefill-first":
            order.reverse()
        for stage in order:
            needed = stage == "decode" or stage in names.model_fields_set
            if needed and getattr(names, stage) not in wiring.profiles:
                raise ValueError(f'there is no profile named "{getattr(names, stage)}"')
        if len({names.decode, names.prefill, names.encode}) < 3:
            raise ValueError("each stage needs a profile of its own")
        self._stages: list[tuple[str, Decider | None]] = []
        for stage in order:
            profile, chosen = getattr(names, stage), getattr(self.params.deciders, stage, "")
            decider = wiring.plugin(Decider, chosen) if chosen else None
            if profile not in wiring.profiles:
                if decider:
                    wiring.warn(f'the {stage} decider has no effect without a profile "{profile}"')
            elif decider or stage in ("decode", order[0]):
                self._stages.append((profile, decider))
            else:
                wiring.warn(f'profile "{profile}" never runs, since deciders.{stage} is not set')

    def next_profiles(self, cycle: Cycle) -> Sequence[str]:
        names = self.params.profiles
        decode = _picks(cycle, names.decode)[:1]
        if names.decode in cycle.results and not decode:
            return ()
        cycle.peer = next(iter(decode or _picks(cycle, names.prefill)), None)
        for profile, decider in cycle.data.setdefault(self, iter(self._stages)):
            if profile == names.decode:
                return (profile,)
            if cycle.may_split and (
                not decider or decider.splits(cycle, decode or _decoders(cycle))
            ):
                return (profile,)
        return ()

    def primary(self, cycle: Cycle) -> str:
        names = self.params.profiles
        cycle.prefill = next(iter(_picks(cycle, names.prefill)), None)
        cycle.encoders = _picks(cycle, names.encode)
        cycle.primary_port = self.params.primary_port
        return names.decode


def _picks(cycle: Cycle, profile: str) -> Sequence[Endpoint]:
    return cycle.results[profile].picks if profile in cycle.results else ()


def _decoders(cycle: Cycle) -> list[Endpoint]:
    """Under prefill-first none is picked yet, so a decider goes by the best match of them all."""
    return Decode.among(cycle.candidates)
