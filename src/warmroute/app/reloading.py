"""Replaces the running config in one step, or else leaves it and says why."""

import logging
from collections import Counter
from collections.abc import Callable

from warmroute.backends.watched_file import WatchedFile
from warmroute.config import Config, ConfigError, load_text
from warmroute.config.document import read_text
from warmroute.config.settings import Settings

log = logging.getLogger(__name__)


class Reloading:
    def __init__(
        self,
        config: Config,
        settings: Settings,
        check: Callable[[Config], None],
        use: Callable[[Config], None],
    ) -> None:
        """`check` raises OSError or ValueError to refuse a new config; `use` installs it."""
        self.outcomes: Counter[str] = Counter()
        self._config, self._settings, self._path = config, settings, settings.config_file
        self._check, self._use = check, use

    async def watch(self) -> None:
        if self._path:
            settings, text = self._settings, self._config.text
            file = WatchedFile(self._path, settings.max_config_bytes, lambda text, _: text, text)
            await file.watch(settings.health_interval / 2, "config", self.load)

    def now(self) -> None:
        """For SIGHUP."""
        if not self._path:
            log.warning("there is no --config-file to reload")
            return
        try:
            self.load(read_text(self._path, self._settings.max_config_bytes))
        except ConfigError as error:
            self._refuse(error)

    def load(self, text: str) -> None:
        if text == self._config.text:
            return
        try:
            config = load_text(text, str(self._path), self._config)
            if changed := config.needs.restart_for(self._config.needs):
                raise ValueError(f"a change to {' or '.join(changed)} needs a restart")
            self._check(config)
        except (ConfigError, ValueError, OSError) as error:
            self._refuse(error)
            return
        self._config = config
        self._use(config)
        self.outcomes["loaded"] += 1
        log.info("reloaded %s", self._path)
        for warning in config.warnings:
            log.warning("%s", warning)

    def _refuse(self, error: Exception) -> None:
        self.outcomes["refused"] += 1
        log.error("keeping the current config: %s", error)
