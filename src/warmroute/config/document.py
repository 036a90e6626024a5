"""A YAML or JSON file that remembers its line numbers and collects what is wrong with it."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

MAX_BYTES = 1 << 20
MAX_NODES = 200_000
MAX_DEPTH = 64
MAX_PROBLEMS = 50

Place = tuple[str | int, ...]

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PASTED = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the no-break space there with a plain one.",
    "```": "Remove the Markdown fence.",
}
_TAG = "tag:yaml.org,2002:"


class Problem(NamedTuple):
    file: str
    line: int
    place: Place
    message: str
    hint: str = ""

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.place)
        where = f"{self.file}:{self.line}" if self.line else self.file
        text = ": ".join(filter(None, (where, path.removeprefix("."), self.message)))
        return "\n  ".join(printable(part) for part in (text, self.hint) if part)


class ConfigError(Exception):
    """Everything that is wrong with a file, in the file's order."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.line)
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:MAX_PROBLEMS]]
        if len(self.problems) > MAX_PROBLEMS:
            lines.append(f"... and {len(self.problems) - MAX_PROBLEMS} more")
        return "\n".join(lines)


def printable(text: str, limit: int = 600) -> str:
    """Users' text, made safe for a terminal or a log line."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return shown + "..." if len(text) > limit else shown


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower()[:100], by_lower, n=1, cutoff=0.6)
    return by_lower[close[0]] if close else None


def suggest(word: str, choices: Iterable[str], listing: str = "") -> str:
    choices = sorted(choices)
    close = nearest(word, choices)
    parts = [f'Did you mean "{close}"?'] if close else []
    if listing and choices:
        parts.append(f"{listing}: {', '.join(choices)}")
    return " ".join(parts)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
        raise ConfigError([Problem(str(path), 0, (), message)]) from None
    if len(raw) > max_bytes:
        message = f"is larger than the limit of {max_bytes:,} bytes"
        raise ConfigError([Problem(str(path), 0, (), message)])
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        problem = Problem(str(path), line, (), "is not UTF-8 text", "Save the file as UTF-8.")
        raise ConfigError([problem]) from None


class Document:
    def __init__(self, text: str, name: str, *, many: bool = False) -> None:
        """With `many`, `data` is the list of the file's YAML documents."""
        self.name = name
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []
        self._lines: dict[Place, int] = {}
        self._nodes = 0
        self.data = self._parse(text.removeprefix("\ufeff"), many)

    def error(self, place: Place, message: str, hint: str = "") -> None:
        self.errors.append(Problem(self.name, self._line(place), place, message, hint))

    def warn(self, place: Place, message: str, hint: str = "") -> None:
        self.warnings.append(Problem(self.name, self._line(place), place, message, hint))

    def raise_errors(self) -> None:
        if self.errors:
            raise ConfigError(self.errors)

    def _line(self, place: Place) -> int:
        key = _folded(place)
        while key and key not in self._lines:
            key = key[:-1]
        return self._lines.get(key, 1)

    def _fatal(self, line: int, message: str, hint: str = "") -> ConfigError:
        return ConfigError([*self.errors, Problem(self.name, line, (), message, hint)])

    def _parse(self, text: str, many: bool) -> Any:
        if text.lstrip().startswith(("{", "[")):
            text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not.
        try:
            self._check_depth(text)
            roots = [node for node in yaml.compose_all(text, _Loader) if node.tag != _TAG + "null"]
            self._scalars = yaml.SafeLoader("")
            if many:
                return [self._build(root, (number,)) for number, root in enumerate(roots)]
            if len(roots) > 1:
                message = "holds more than one YAML document"
                raise self._fatal(roots[1].start_mark.line + 1, message, "Keep only one.")
            return self._build(roots[0], ()) if roots else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            near = "".join(text.split("\n")[max(0, line - 2) : line])
            hint = next((hint for mark, hint in _PASTED.items() if mark in near), "")
            raise self._fatal(line, f"is not valid YAML: {error.problem}", hint) from None
        except (yaml.YAMLError, UnicodeError):
            bad = next((i for i, c in enumerate(text) if not (c.isprintable() or c in "\t\r\n")), 0)
            line = text.count("\n", 0, bad) + 1
            raise self._fatal(line, "holds a character that YAML does not allow") from None

    def _check_depth(self, text: str) -> None:
        """Before composing, which recurses in C and could overflow the stack."""
        depth = 0
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
                if depth > MAX_DEPTH:
                    line = event.start_mark.line + 1 if event.start_mark else 1
                    raise self._fatal(line, f"nests deeper than {MAX_DEPTH} levels")
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1

    def _build(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self._nodes += 1
        if self._nodes > MAX_NODES or depth > MAX_DEPTH:
            limit = f"{MAX_NODES:,} values" if depth <= MAX_DEPTH else f"{MAX_DEPTH} levels"
            raise self._fatal(line, f"expands to more than {limit}", "Check its YAML aliases.")
        self._lines.setdefault(_folded(place), line)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*place, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        if node.tag in (_TAG + "str", _TAG + "timestamp", _TAG + "value", _TAG + "merge"):
            return node.value
        try:
            return self._scalars.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise self._fatal(line, f'cannot read the value "{node.value}"') from None

    def _mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self._fatal(line, "has a key that is not plain text")
            if key.tag == _TAG + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(built := self._build(source, place, depth), dict):
                        raise self._fatal(line, "<< can only merge a mapping")
                    merged = built | merged
            elif key.value in own:
                message = f'"{key.value}" is given twice'
                self.errors.append(Problem(self.name, line, place, message, "Keep one."))
            else:
                self._lines[_folded((*place, key.value))] = line
                own[key.value] = self._build(value, (*place, key.value), depth)
        return merged | own


def _folded(place: Place) -> Place:
    return tuple(key.lower() if isinstance(key, str) else key for key in place)
