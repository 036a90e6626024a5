"""Keys of a bench config that earlier versions took with any value, and ignored.

A file that ran then must run now. So where such a key cannot be used, it is left out with a
warning, and not refused.
"""

from typing import Any

from warmroute.config.document import Place

_OF_THE_API = ("response_format", "session_token_header_key")
_OF_A_SWEEP = ("type", "num_requests", "timeout", "saturation_percentile")


def key_holding(fault: Place, root: object) -> Place:
    """The place of such a key, if the fault is in one. Otherwise ()."""
    for end in range(2, len(fault) + 1):
        if _was_ignored(fault[:end], root) and _at(root, fault[:end]) is not None:
            return fault[:end]
    return ()


def without(value: Any, place: Place) -> Any:
    """A copy, since YAML's anchors may have put the same section in several places."""
    first, rest = place[0], place[1:]
    if isinstance(value, list):
        return [without(each, rest) if at == first else each for at, each in enumerate(value)]
    kept = {key: each for key, each in value.items() if str(key).lower() != first}
    return kept | {first: without(_at(value, (first,)), rest)} if rest else kept


def _was_ignored(place: Place, root: object) -> bool:
    match place:
        case ("api", key):
            return key in _OF_THE_API
        case ("load", "sweep", key):  # A sweep without targets was refused.
            return key in _OF_A_SWEEP and bool(_at(root, ("report", "goodput", "constraints")))
        case (*_, "data", "multimodal"):
            return True
        case (*holder, "data", "conversation_replay"):  # So was data of this type.
            return str(_at(root, (*holder, "data", "type"))).lower() != "conversation_replay"
    return False


def _at(value: Any, place: Place) -> Any:
    """Letter case is free. None if nothing is there."""
    for step in place:
        if isinstance(value, list) and isinstance(step, int):
            value = value[step]
        elif isinstance(value, dict):
            value = next((each for key, each in value.items() if str(key).lower() == step), None)
        else:
            return None
    return value
