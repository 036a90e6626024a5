"""Reads a whole config. Each load makes fresh plugins."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from warmroute.config import flow_control, newer, older
from warmroute.config.assembly import Assembly
from warmroute.config.document import MAX_BYTES, Document, Place, Problem, read_text, suggest
from warmroute.config.needs import Needs, find_needs
from warmroute.config.profiles import build_profiles, find_handler
from warmroute.config.schema import DataLayer, PluginEntry, Root
from warmroute.config.validate import fields, validate
from warmroute.core.scheduling.scheduler import Scheduler
from warmroute.plugins.sources.file_discovery import FileDiscovery
from warmroute.plugins.sources.metrics import MetricsSource
from warmroute.plugins.sources.models import ModelsSource
from warmroute.plugins.sources.parsers import Parser
from warmroute.wire.apis import read_by

GATES = ("flowControl", "haPopulateNonLeaderDatastore")
DEFAULT_PARSERS = ("openai-parser", "anthropic-parser", "vllmhttp-parser", "sglanghttp-parser")


@dataclass(frozen=True)
class Config:
    scheduler: Scheduler
    warnings: Sequence[Problem]
    # Names of the plugins that were added without being declared.
    injected: frozenset[str]
    # The APIs whose request bodies are read.
    apis: frozenset[str]
    metrics_source: MetricsSource.Params | None
    discovery: FileDiscovery.Params | None
    models_source: ModelsSource.Params = field(default_factory=ModelsSource.Params)
    text: str = field(default="", repr=False)
    needs: Needs = field(default_factory=Needs, repr=False)

    @property
    def scrape_seconds(self) -> float:
        """llm-d's 50 ms if a plugin routes by scraped load. Otherwise a second does."""
        if self.metrics_source and self.metrics_source.interval:
            return self.metrics_source.interval
        readers = {plugin.name for plugin in self.scheduler.plugins if plugin.reads_metrics}
        if not self.scheduler.flow_rules:
            readers -= self.injected  # The default detector then only sheds, which can lag.
        return 0.05 if readers else 1.0


def preset_names() -> list[str]:
    folder = files("warmroute.config") / "presets"
    return sorted(entry.name.removesuffix(".yaml") for entry in folder.iterdir())


def preset_text(name: str) -> str:
    return (files("warmroute.config") / "presets" / f"{name}.yaml").read_text("utf-8")


def load_file(path: str | Path, max_bytes: int = MAX_BYTES) -> Config:
    return load_text(read_text(Path(path), max_bytes), str(path))


def load_text(text: str, name: str = "config", running: Config | None = None) -> Config:
    """Raises ConfigError with every problem found. Opens no connection.

    Plugins take over what their namesakes in `running` know.
    """
    document = Document(text, name)
    root = _read_root(document)
    flow_control_on = _check_gates(root.feature_gates, document)
    assembly = Assembly(document, running.scheduler.plugins if running else ())
    for index, raw in enumerate(root.plugins):
        place = ("plugins", index)
        if entry := validate(PluginEntry, raw, document, place):
            for current in older.upgrade_plugin(entry, document, place):
                newer.drop_from_plugin(current, document, place)
                assembly.declare(current, place)
    profiles = build_profiles(root.scheduling_profiles, assembly)
    assembly.profiles = tuple(profiles)
    handler = find_handler(assembly)
    apis = _apis(root, assembly)
    metrics_source = _metrics_source(root.data_layer, assembly)
    discovery = _discovery(root.data_layer, assembly)
    detector = flow_control.find_detector(root.flow_control, root.saturation_detector, assembly)
    rules = flow_control.build_rules(root.flow_control, assembly) if flow_control_on else None
    flow_control.warn_of_unused(root.flow_control, rules, assembly)
    assembly.set_up_all()
    document.raise_errors()
    assert handler is not None
    scheduler = Scheduler(handler, profiles, assembly.ready, detector, rules)
    return Config(
        scheduler,
        sorted(document.warnings, key=lambda problem: problem.line),
        frozenset(assembly.injected),
        apis,
        metrics_source,
        discovery,
        next((source.params for source in assembly.of_kind(ModelsSource)), ModelsSource.Params()),
        text,
        find_needs(scheduler.plugins, discovery),
    )


def _read_root(document: Document) -> Root:
    if not isinstance(document.data, dict):
        found = "is empty" if document.data is None else "is not a mapping of keys to values"
        hint = 'A config starts with "apiVersion: llm-d.ai/v1alpha1".'
        document.error((), found, hint)
        document.raise_errors()
    older.upgrade_root(document)
    newer.drop_from_sections(document)
    if root := validate(Root, document.data, document, ()):
        return root
    # Go on with the lists, so that their problems are reported in the same run.
    given = {key.lower(): value for key, value in document.data.items()}
    if any(key not in map(str.lower, fields(Root)) for key in given) and "plugins" not in given:
        document.raise_errors()
    lists = {key: value for key, value in given.items() if isinstance(value, list)}
    return Root.model_construct(
        api_version="llm-d.ai/v1alpha1",
        kind="EndpointPickerConfig",
        plugins=lists.get("plugins", []),
        scheduling_profiles=lists.get("schedulingprofiles", []),
    )


def _check_gates(gates: Sequence[str], document: Document) -> bool:
    """Whether flow control is on."""
    on = False
    for index, gate in enumerate(gates):
        place = ("featureGates", index)
        name, has_value, value = (part.strip() for part in gate.partition("="))
        if has_value and value.lower() not in ("true", "false"):
            document.error(place, f'"{name}" must be true or false, not "{value}"')
        elif name in older.REMOVED_GATES:
            document.warn(place, f'has no effect: the gate "{name}" no longer exists')
        elif name not in GATES:
            document.error(place, f'unknown gate "{name}"', suggest(name, GATES, "Known"))
        elif name != "flowControl":
            document.warn(place, "has no effect: there is no leader election")
        else:
            on = value.lower() != "false"
    return on


def _apis(root: Root, assembly: Assembly) -> frozenset[str]:
    references = root.request_handler.parsers or ([root.parser] if root.parser else [])
    names: frozenset[str] = frozenset()
    for index, name in enumerate([r.plugin_ref for r in references] or DEFAULT_PARSERS):
        if name in (*DEFAULT_PARSERS, "passthrough-parser") and name not in assembly.plugins:
            assembly.inject(name)
        place = ("requestHandler", "parsers", index) if not root.parser else ("parser",)
        if parser := assembly.refer(name, (*place, "pluginRef"), Parser.kind):
            names |= read_by(parser.type)
    return names


def _metrics_source(layer: DataLayer, assembly: Assembly) -> MetricsSource.Params | None:
    listed = []
    for index, source in enumerate(layer.sources):
        place = ("dataLayer", "sources", index)
        listed.append(assembly.refer(source.plugin_ref, (*place, "pluginRef"), "source"))
        for number, extractor in enumerate(source.extractors):
            assembly.refer(extractor.plugin_ref, (*place, "extractors", number, "pluginRef"))
    declared = assembly.of_kind(MetricsSource) if layer.inject_defaults else []
    for plugin in (*listed, *declared):
        if isinstance(plugin, MetricsSource):
            return plugin.params
    return MetricsSource.Params() if layer.inject_defaults else None


def _discovery(layer: DataLayer, assembly: Assembly) -> FileDiscovery.Params | None:
    chosen = None
    if endpoints := layer.discovery.endpoints:
        place: Place = ("dataLayer", "discovery", "endpoints", "pluginRef")
        chosen = assembly.refer(endpoints.plugin_ref, place, FileDiscovery.kind)
    elif layer.discovery.plugin_ref:
        place = ("dataLayer", "discovery", "pluginRef")
        chosen = assembly.refer(layer.discovery.plugin_ref, place, FileDiscovery.kind)
    for plugin in assembly.of_kind(FileDiscovery):
        if plugin is not chosen:
            message = "has no effect unless dataLayer.discovery.pluginRef names it"
            assembly.document.warn(assembly.place(plugin), message)
    return chosen.params if isinstance(chosen, FileDiscovery) else None
