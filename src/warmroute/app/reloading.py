"""Replaces the running config in one step, or else leaves it and says why."""

import logging
from collections import Counter
from collections.abc import Callable

from warmroute.backends.watched_file import WatchedFile, WatchedFiles
from warmroute.config import Config, ConfigError, load_text
from warmroute.config.document import Problem, read_text
from warmroute.config.settings import Settings

log = logging.getLogger(__name__)


class Reloading:
    def __init__(
        self,
        config: Config,
        settings: Settings,
        files: WatchedFiles,
        check: Callable[[Config], None],
        use: Callable[[Config], None],
    ) -> None:
        """`check` raises OSError or ValueError to refuse a new config; `use` installs it."""
        self.outcomes: Counter[str] = Counter()
        self._config, self._settings, self._path = config, settings, settings.config_file
        self._check, self._use = check, use
        self._file: WatchedFile[str] | None = None
        if self._path:
            self._file = WatchedFile(files, self._path, lambda text, _: text, config.text)

    async def watch(self) -> None:
        if self._file:
            await self._file.watch(self._settings.health_interval / 2, "config", self._load)

    def now(self) -> None:
        """For SIGHUP."""
        if not (self._path and self._file):
            log.warning("there is no --config-file to reload")
            return
        try:
            text = read_text(self._path, self._settings.max_config_bytes)
            self._replace(text)
        except ConfigError as error:
            self.outcomes["refused"] += 1
            log.error("keeping the current config: %s", error)
        else:
            self._file.keep(text)

    def _load(self, text: str) -> None:
        try:
            self._replace(text)
        except ConfigError:
            self.outcomes["refused"] += 1
            raise

    def _replace(self, text: str) -> None:
        """Raises ConfigError."""
        if text == self._config.text:
            return
        try:
            config = load_text(text, str(self._path), self._config)
            if changed := config.needs.restart_for(self._config.needs):
                raise ValueError(f"a change to {' or '.join(changed)} needs a restart")
            self._check(config)
        except (ValueError, OSError) as error:
            raise ConfigError([Problem(str(self._path), 0, (), str(error))]) from None
        self._config = config
        self._use(config)
        self.outcomes["loaded"] += 1
        log.info("reloaded %s", self._path)
        for warning in config.warnings:
            log.warning("%s", warning)
