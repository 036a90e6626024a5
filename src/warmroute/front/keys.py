"""Which keys let a client in, and whose they are."""

import asyncio
import hmac
import logging
from collections.abc import Callable
from dataclasses import replace

from warmroute.backends.watched_file import Guard, WatchedFile, WatchedFiles
from warmroute.config import key_edits
from warmroute.config.settings import Settings
from warmroute.config.teams import Teams, digest, is_teams_file
from warmroute.core import Refusal
from warmroute.core.api.team import Team

log = logging.getLogger(__name__)

# A change applies when it is seen for the second time, so within a second.
WATCH_SECONDS = 0.5
# With a teams file, the team of the plain API keys. The file may give it limits.
DEFAULT_TEAM = "default"
# Without a teams file, a key lets its holder do anything.
NO_TEAM = Team("")


class Keys:
    """It exists only if keys are required, so having none at the moment lets nobody in."""

    def __init__(
        self, settings: Settings, on_teams: Callable[[Teams], None] = lambda _: None
    ) -> None:
        self._on_teams = on_teams
        self._settings = settings
        self._plain, self._teams = settings.api_keys, Teams()
        self._tasks: list[asyncio.Task[None]] = []
        self._index()

    def team_of(self, key: bytes) -> Team | None:
        return self._by_key.get(digest(key)) if key else None

    def digests_of(self, team: str) -> list[bytes]:
        return [key for key, each in self._by_key.items() if each.name == team]

    def start(self, files: WatchedFiles) -> None:
        """Reads the files, and follows them. Raises ConfigError."""
        settings = self._settings
        if path := settings.api_key_file:
            plain = WatchedFile(files, path, key_edits.read_keys)
            self._use_plain(plain.read())
            watch = plain.watch(
                WATCH_SECONDS, "API keys", self._use_plain, Guard(self._revoke_plain)
            )
            self._tasks.append(asyncio.create_task(watch))
        if path := settings.teams_file:
            listed = WatchedFile(files, path, key_edits.read_teams)
            self._use_teams(listed.read())
            if not self._teams.is_surely_whole:
                log.warning(
                    "if %s has lost its last lines, a team may have lost its limits; so that this "
                    'shows, write "version: 2" and end the file with a line "..."',
                    path,
                )
            guard = Guard(self._revoke_of_teams, self._check_last_team)
            watch = listed.watch(WATCH_SECONDS, "teams", self._use_teams, guard)
            self._tasks.append(asyncio.create_task(watch))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _use_plain(self, keys: frozenset[bytes]) -> None:
        if not keys:
            log.warning("%s is empty, so none of its keys works", self._settings.api_key_file)
        elif keys != self._plain:
            log.info("API keys in use: %d", len(keys))
        self._plain = keys
        self._index()

    def _use_teams(self, found: Teams) -> None:
        log.info("teams in use: %d; their keys: %d", len(found.listed), len(found.by_key))
        self._teams = found
        self._index()
        self._on_teams(found)

    def _check_last_team(self, found: Teams) -> None:
        key_edits.check_last_team(self._teams, found, str(self._settings.teams_file))

    async def _revoke_plain(self, old: str, refused: str) -> None:
        removed = await asyncio.to_thread(key_edits.removed_keys, old, refused)
        self._plain = frozenset(key for key in self._plain if digest(key) not in removed)
        self._index_after_revoking()

    async def _revoke_of_teams(self, old: str, refused: str) -> None:
        if not is_teams_file(refused):  # Such as an error page that a script saved: no edit.
            return
        removed = await asyncio.to_thread(key_edits.removed_keys, old, refused)
        left = {key: team for key, team in self._teams.by_key.items() if key not in removed}
        self._teams = replace(self._teams, by_key=left)
        self._index_after_revoking()

    def _index_after_revoking(self) -> None:
        before = len(self._by_key)
        self._index()
        if count := before - len(self._by_key):
            log.warning("keys that a refused file lacks, and that no longer work: %d", count)

    def _index(self) -> None:
        """A key that is in both files is its team's."""
        default = NO_TEAM
        if self._settings.teams_file:
            named = (team for team in self._teams.listed if team.name == DEFAULT_TEAM)
            default = next(named, Team(DEFAULT_TEAM))
        by_key = {**dict.fromkeys(sorted(map(digest, self._plain)), default), **self._teams.by_key}
        salted = {NO_TEAM.name: NO_TEAM}
        for key, team in by_key.items():
            if team.name not in salted:
                salted[team.name] = replace(team, cache_salt=_cache_salt(key))
        self._by_key = {
            key: replace(salted[team.name], key_digest=key) for key, team in by_key.items()
        }


def wrong_key() -> Refusal:
    return Refusal(401, "invalid_api_key", "The API key is missing or wrong.")


def _cache_salt(first_key: bytes) -> str:
    """From a secret that every replica has and no other team does. Later keys leave it alone."""
    return hmac.digest(first_key, b"warmroute cache salt", "sha256").hex()
