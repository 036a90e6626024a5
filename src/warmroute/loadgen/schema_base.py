"""What the sections of a bench config are made of."""

from typing import Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from warmroute.core import Parameters
from warmroute.core.api.parameters import ignored

MAX_TOKENS = 2_000_000
_MAPPING = "a distribution such as {mean: 5, std_dev: 2, min: 1, max: 10}"


class Section(Parameters):
    model_config = ConfigDict(alias_generator=None)


def one_of(supported: tuple[str, ...], unsupported: tuple[str, ...] = ()) -> BeforeValidator:
    def check(given: object) -> object:
        if str(given).lower() in unsupported:
            raise ValueError(f'"{given}" is not supported; these are: {", ".join(supported)}')
        return next((name for name in supported if name.lower() == str(given).lower()), given)

    return BeforeValidator(check)


class Distribution(Section):
    type: Literal["normal", "skew_normal", "lognormal", "uniform", "poisson", "fixed"] = "normal"
    min: int = Field(10, ge=0, le=MAX_TOKENS)
    max: int = Field(1024, ge=0, le=MAX_TOKENS)
    mean: float = Field(512, ge=0, le=MAX_TOKENS)
    std_dev: float = Field(200, ge=0, le=MAX_TOKENS)
    variance: float | None = Field(None, ge=0, le=MAX_TOKENS**2)
    skew: float = Field(0, ge=-1000, le=1000)
    total_count: Any = ignored("each request draws its own length")

    @model_validator(mode="before")
    @classmethod
    def _from_a_number(cls, given: object) -> object:
        if isinstance(given, str):
            if not given.strip().isdecimal():
                raise ValueError(f"should be a whole number, or {_MAPPING}")
            given = int(given)
        if isinstance(given, int) and not isinstance(given, bool):
            if not 0 <= given <= MAX_TOKENS:
                raise ValueError(f"should be from 0 to {MAX_TOKENS:,} tokens")
            return {"type": "fixed", "mean": given, "min": given, "max": given}
        return given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max and (
            self.type != "fixed" or {"min", "max"} <= self.model_fields_set
        ):
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class Amount(Distribution):
    """Of something that need not be whole, such as seconds."""

    min: float = Field(0, ge=0, le=MAX_TOKENS)  # type: ignore[assignment]
    max: float = Field(1024, ge=0, le=MAX_TOKENS)  # type: ignore[assignment]
    mean: float = Field(0, ge=0, le=MAX_TOKENS)
    std_dev: float = Field(0, ge=0, le=MAX_TOKENS)

    @model_validator(mode="before")
    @classmethod
    def _from_a_number(cls, given: object) -> object:
        if isinstance(given, str):
            try:
                given = float(given)
            except ValueError:
                raise ValueError(f"should be a number without a unit, or {_MAPPING}") from None
        if isinstance(given, int | float) and not isinstance(given, bool):
            if not 0 <= given <= MAX_TOKENS:
                raise ValueError(f"should be from 0 to {MAX_TOKENS:,}")
            return {"type": "fixed", "mean": given}
        return given


def fixed(tokens: int) -> Distribution:
    return Distribution.model_validate(tokens)
