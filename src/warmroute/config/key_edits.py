"""What a broken or cut file of keys or teams must not grant. No message quotes a key."""

import re

from warmroute.config import cuts, teams
from warmroute.config.document import ConfigError, Problem
from warmroute.config.teams import Teams, digest

# What a cut leaves of a key, such as "sk-", can be guessed. This many characters reach well past
# the usual prefixes.
SHORTEST_OPEN_KEY_CHARS = 16
_COMMENT = re.compile(r"(?:^|\s)#.*")
# A broken file cannot be parsed, so it is split in each way that could set a key apart.
_WORDS = [re.compile(each) for each in (r"\S+", r"""[^\s,\[\]{}"']+""", r"\w[\w-]*")]
_HASH = re.compile(r"[0-9a-fA-F]{64}")


def read_keys(text: str, name: str) -> frozenset[bytes]:
    """Raises ConfigError."""
    keys = teams.keys_from_text(text, name)
    if cuts.is_open(text) and (last := text.splitlines()[-1].strip()):
        _check_open_key(last, text, name)
    return keys


def read_teams(text: str, name: str) -> Teams:
    """Raises ConfigError."""
    found = teams.from_text(text, name)
    if cuts.is_open(text) and digest((last := text.split()[-1]).encode()) in found.by_key:
        _check_open_key(last, text, name)
    return found


def removed_keys(old: str, new: str) -> set[bytes]:
    """Digests that include those of the keys that `old` has and `new` lacks. Neither is parsed."""
    return _mentioned(old) - _mentioned(new)


def check_last_team(old: Teams, new: Teams, name: str) -> None:
    """For a file that may be cut, which can leave its last team without a limit that it had.

    Raises ConfigError.
    """
    for team in new.listed[-1:]:
        before = next((each for each in old.listed if each.name == team.name), team)
        if (
            (team.models is None and before.models is not None)
            or (before.tokens_per_minute and not team.tokens_per_minute)
            or (before.max_open_requests and not team.max_open_requests)
            or (before.priority < 0 and team.priority > before.priority)
        ):
            message = f"may be cut short, and its last team, {team.name}, would lose a limit"
            hint = f'If you mean that, end the file with a line "{cuts.END_MARK}".'
            raise ConfigError([Problem(name, 0, (), message, hint)])


def _check_open_key(key: str, text: str, name: str) -> None:
    if len(key) < SHORTEST_OPEN_KEY_CHARS:
        message = "may be cut short, as it ends in a short key with no line break"
        hint = "If the key is whole, add a line break after it."
        raise ConfigError([Problem(name, len(text.splitlines()), (), message, hint)])


def _mentioned(text: str) -> set[bytes]:
    text = _COMMENT.sub("", text)
    words = {word for pattern in _WORDS for word in pattern.findall(text)}
    return {digest(word.encode()) for word in words} | set(map(bytes.fromhex, _HASH.findall(text)))
