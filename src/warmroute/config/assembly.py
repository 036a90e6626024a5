"""Makes the declared plugins, adds the ones they need, and connects them."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from warmroute.config import catalog
from warmroute.config.document import Document, Place, suggest
from warmroute.config.schema import PluginEntry
from warmroute.config.validate import validate
from warmroute.core import Plugin, Producer
from warmroute.core.api.plugin import TYPES

P = TypeVar("P", bound=Plugin)


class _AlreadyReported(Exception):
    """A plugin depends on one that is broken. Saying so again would only add noise."""


class _BadReference(ValueError):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


class Assembly:
    """Also the `Wiring` that each plugin's `setup` receives."""

    def __init__(self, document: Document, running: Sequence[Plugin] = ()) -> None:
        self.document = document
        self._running = {(plugin.name, plugin.type): plugin for plugin in running}
        self.profiles: Sequence[str] = ()
        self.injected: set[str] = set()
        # Plugins whose setup has run, each after those that it asked for.
        self.ready: list[Plugin] = []
        self._plugins: dict[str, Plugin] = {}
        self._places: dict[str, Place] = {}
        self._broken: set[str] = set()
        self._setting_up: list[str] = []

    @property
    def plugins(self) -> Mapping[str, Plugin]:
        return self._plugins

    @property
    def has_unknown_plugins(self) -> bool:
        return bool(self._broken - self._plugins.keys())

    def place(self, plugin: Plugin) -> Place:
        return self._places[plugin.name]

    def declare(self, entry: PluginEntry, place: Place) -> None:
        name = entry.name or entry.type
        if name in self._places:
            hint = 'Give each a different "name".'
            self.document.error(place, f'another plugin is already named "{name}"', hint)
            return
        self._places[name] = place
        try:
            cls = catalog.find(entry.type)
        except catalog.UnknownType as error:
            self.document.error((*place, "type"), str(error), error.hint)
            self._broken.add(name)
            return
        where = (*place, "parameters")
        params = validate(cls.Params, entry.parameters, self.document, where, entry.type)
        if params is None:
            # Kept, so that references to it and its kind can still be checked.
            self._broken.add(name)
            params = cls.Params.model_construct()
        self._plugins[name] = cls(name, params)

    def inject(self, kind: str) -> Plugin:
        """Add a plugin with its default parameters."""
        name = kind
        while name in self._places:
            name += "-default"
        self.declare(PluginEntry(type=kind, name=name), ("plugins",))
        self.injected.add(name)
        return self._plugins[name]

    def of_kind(self, kind: type[P]) -> list[P]:
        return [plugin for plugin in self._plugins.values() if isinstance(plugin, kind)]

    def refer(self, name: str, place: Place, kind: str = "") -> Plugin | None:
        """Resolve a pluginRef, or report why not."""
        try:
            plugin = self._find(name)
        except _BadReference as error:
            self.document.error(place, str(error), error.hint)
        except _AlreadyReported:
            pass
        else:
            if not kind or plugin.kind == kind:
                return plugin
            self.document.error(place, f'"{name}" is a {plugin.kind}, but a {kind} is needed')
        return None

    def set_up_all(self) -> None:
        for plugin in list(self._plugins.values()):
            self._set_up(plugin)

    def plugin(self, kind: type[P], name: str = "") -> P:
        name = name or kind.type
        if name not in self._places and issubclass(TYPES.get(name, Plugin), Producer):
            self.inject(name)
        found = self._find(name)
        if not isinstance(found, kind):
            raise _BadReference(f'cannot use "{name}", which is a {found.type}')
        if name in self._setting_up:
            raise _BadReference(f"depends on itself: {' -> '.join([*self._setting_up, name])}")
        self._set_up(found)
        if name in self._broken:
            raise _AlreadyReported
        return found

    def warn(self, message: str) -> None:
        self.document.warn(self._places[self._setting_up[-1]], message)

    def _find(self, name: str) -> Plugin:
        if name in self._plugins:
            return self._plugins[name]
        if name in self._broken:
            raise _AlreadyReported
        hint = suggest(name, self._places, "Defined here")
        if name in TYPES:
            hint = f'Declare it under plugins, as "- type: {name}".'
        raise _BadReference(f'no plugin named "{name}"', hint)

    def _set_up(self, plugin: Plugin) -> None:
        if plugin.name in self._broken or plugin in self.ready:
            return
        self._setting_up.append(plugin.name)
        try:
            plugin.setup(self)
            # Taken out, or each config would keep all those before it alive.
            if old := self._running.pop((plugin.name, plugin.type), None):
                plugin.inherit(old)
        except _AlreadyReported:
            self._broken.add(plugin.name)
        except Exception as error:
            self._broken.add(plugin.name)
            cause = str(error) if isinstance(error, ValueError) else f"setup failed: {error!r}"
            hint = getattr(error, "hint", "")
            self.document.error(self.place(plugin), f"{plugin.type}: {cause}", hint)
        else:
            self.ready.append(plugin)
        finally:
            self._setting_up.pop()
