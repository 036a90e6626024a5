"""Whether a file's new text may have been cut short, judged beside the text that is in use.

A cut file is often valid. A cut at a line's end even looks exactly like deleting the last lines,
so some texts can only be doubted.
"""

from collections import Counter
from enum import Enum
from typing import NamedTuple

# YAML's own mark for the end of a document.
END_MARK = "..."


class Ending(Enum):
    WHOLE = "looks whole"
    OPEN_LINE = "may be cut short, as its last line has no line break"
    SHORTER = "may be cut short, as its last lines are gone"
    CUT = "is cut short in the middle of a line"
    UNMARKED = f'is cut short, as its last line is no longer "{END_MARK}"'


class Change(NamedTuple):
    ending: Ending
    # The start of the old text, as far as the new one surely reaches. What is missing from this
    # part was removed on purpose.
    reached: str


def judge(old: str, new: str) -> Change:
    before, after = _lines(old), _lines(new)
    kept_before, kept_after = _through_last_shared(before, after)
    reached = "\n".join(before[:kept_before])
    if marks_its_end(new):
        return Change(Ending.WHOLE, old)
    if new and old.startswith(new) and is_open(new) and _first_line(old[len(new) :]).strip():
        return Change(Ending.CUT, reached)
    if before[-1:] == [END_MARK]:
        return Change(Ending.UNMARKED, reached)
    is_closed = after[-1:] == before[-1:] or new.endswith(("]", "}"))
    if _is_in_braces(new) or (is_open(new) and not is_closed):
        return Change(Ending.OPEN_LINE, reached)
    if len(after) - kept_after < len(before) - kept_before:
        return Change(Ending.SHORTER, reached)
    return Change(Ending.WHOLE, old)


def marks_its_end(text: str) -> bool:
    """In JSON and YAML's flow style, the last brace does that."""
    is_balanced = _is_in_braces(text) and text.count("{") == text.count("}")
    return is_balanced or _lines(text)[-1:] == [END_MARK]


def is_open(text: str) -> bool:
    """Whether its last line lacks a line break."""
    return bool(text) and not text.endswith(("\n", "\r"))


def _is_in_braces(text: str) -> bool:
    return text.lstrip().startswith("{")


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def _through_last_shared(before: list[str], after: list[str]) -> tuple[int, int]:
    """How many lines of each lead up to the last line that both have, that one included.

    Lines that repeat, such as `port: 8000`, do not say where in a file they are.
    """
    counts = Counter(before)
    places = {line: number for number, line in enumerate(after, 1)}
    for number in range(len(before), 0, -1):
        line = before[number - 1]
        if counts[line] == 1 and line in places:
            return number, places[line]
    return 0, 0
