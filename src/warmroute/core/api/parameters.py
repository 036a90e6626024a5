"""The base of everything that a user writes in YAML."""

import math
import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_TERM = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ns|us|µs|ms|s|m|h)")
# Not "m", which is a thousandth there.
_QUANTITY = re.compile(r"(\d{1,18}(?:\.\d{1,9})?(?:[eE]\+?\d{1,2})?)(?:([kKMGT])(i?))?")


def parse_duration(value: object) -> float:
    """Seconds from Go's spelling, such as 200ms or 1m30s."""
    text = str(value).strip().lower()
    if text == "0":
        return 0.0
    if not text or _TERM.sub("", text):
        raise ValueError("should be a duration with its unit, such as 200ms or 30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text))


Duration = Annotated[float, BeforeValidator(parse_duration), Field(json_schema_extra={"unit": "s"})]


def parse_quantity(value: object) -> int:
    """A whole number from Kubernetes' spelling, such as 1k, 1e9 or 10Gi."""
    found = _QUANTITY.fullmatch(str(value).strip())
    if not found:
        raise ValueError("should be a quantity of 0 or more, such as 5000, 1k or 10Gi")
    power = " kmgt".index((found[2] or " ").lower())
    return math.ceil(float(found[1]) * math.pow(1024 if found[3] else 1000, power))


Quantity = Annotated[int, BeforeValidator(parse_quantity)]


class Parameters(BaseModel):
    """Fields are snake_case in Python and camelCase in YAML, where letter case is free."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _match_any_case(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        types = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
        known = {key.lower(): key for key in types}
        matched = {}
        for key, value in given.items():
            spelled = known.get(str(key).lower())
            if spelled in matched:
                raise ValueError(f'"{spelled}" is given twice, in different letter case')
            # A key with no value counts as left out, as it does in llm-d.
            if value is not None or spelled is None:
                matched[spelled or str(key)] = _choice(value, types.get(spelled or ""))
        return matched


def _choice(value: object, annotation: object) -> object:
    """Of a field with fixed choices, the one that is meant: https by HTTPS, and 1 by "1"."""
    if isinstance(value, str):
        for each in (annotation, *get_args(annotation)):
            for choice in get_args(each) if get_origin(each) is Literal else ():
                if str(choice).lower() == value.strip().lower():
                    return choice
    return value


def ignored(why: str, alias: str | None = None) -> Any:
    """Declare a parameter that is accepted for llm-d's sake. Setting it earns a warning."""
    return Field(None, alias=alias, description=f"No effect: {why}.", exclude=True)


def search(low: float, high: float, *, only_if_given: bool = False) -> dict[str, Any]:
    """As a field's `json_schema_extra`: the range that `warmroute tune` tries.

    `only_if_given` is for a parameter that llm-d's plugin of the same name lacks.
    """
    return {"search": [low, high], "only_if_given": only_if_given}
