"""Figures as people read them."""

import math
from collections.abc import Iterable, Mapping, Sequence

# A split between hundreds of adapters would bury the other settings.
MOST_LISTED = 12
# What a report's rates and capacities count: its `load_unit`.
REQUESTS_A_SECOND, AGENTS = "requests a second", "agents"
TARGET_NAMES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "ntpot": "latency for each token",
    "request_latency": "latency",
}


def number(value: float, digits: int = 3) -> str:
    """With at least `digits` significant digits, and never an exponent."""
    if not value or not math.isfinite(value):
        return f"{abs(value):.0f}"
    places = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{places}f}"
    return text.rstrip("0").rstrip(".") if places else text


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def a_second(rate: float) -> str:
    shown = number(rate)
    return f"{shown} request{'s' * (shown != '1')} a second"


def has_agents(report: Mapping[str, object]) -> bool:
    return report.get("load_unit") == AGENTS


def load(report: Mapping[str, object], rate: float) -> str:
    if not has_agents(report):
        return a_second(rate)
    return f"{number(rate)} agent{'s' * (rate != 1)}"


def short_load(report: Mapping[str, object], rate: float, digits: int = 3) -> str:
    return load(report, rate) if has_agents(report) else f"{number(rate, digits)}/s"


def listed(names: Iterable[str]) -> str:
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last


def share(part: int, whole: int) -> str:
    return f"{number(100 * part / whole, 2)}%"


def stages(numbers: Sequence[int]) -> str:
    return f"stage{'s' * (len(numbers) > 1)} {listed(map(str, numbers))}"


def targets(seconds: Mapping[str, float]) -> str:
    each = [f"{TARGET_NAMES[name]} {number(1000 * limit, 6)} ms" for name, limit in seconds.items()]
    return ", ".join(each) or "none"


def signed(difference: float, places: int = 1) -> str:
    rounded = round(difference, places)
    return f"{rounded:+,.{places}f}" if rounded else "0"


def change(before: float | None, after: float | None) -> str:
    """A table's cell for how far `after` is from `before`."""
    if not before or after is None:
        return "-"
    return f"{signed(100 * (after / before - 1), 0)}%"


def more_than(high: float, low: float) -> str:
    """As a percentage or as a multiple, whichever is easier to picture."""
    ratio = high / low
    return f"{number(ratio)} times" if ratio >= 2 else f"{number(100 * (ratio - 1), 2)}% more than"


def setting(value: object) -> str:
    """The value of a flag, or of a config's key."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return number(value, 6)
    if isinstance(value, dict):
        return ", ".join(f"{key} {setting(each)}" for key, each in value.items())
    if isinstance(value, list | tuple):
        more = f"; and {len(value) - MOST_LISTED:,} more" * (len(value) > MOST_LISTED)
        return "; ".join(map(setting, value[:MOST_LISTED])) + more
    return str(value)
