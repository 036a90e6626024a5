"""What a config's plugins need from the process that runs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warmroute.core import Plugin
from warmroute.plugins.prefix.precise import PrecisePrefixCache
from warmroute.plugins.prefix.tokens import TokenEstimate
from warmroute.plugins.sources.file_discovery import FileDiscovery


@dataclass(frozen=True)
class Needs:
    # The indexes that must be fed the servers' KV events.
    kv_events: Sequence[PrecisePrefixCache] = ()
    # Whether one of them listens on an address, which only one process can do.
    listens_for_events: bool = False
    # How to tokenize prompts; None if an estimate is enough.
    tokenizer: TokenEstimate.Params | None = None
    # Optional modules, each with the extra that installs it.
    extras: Mapping[str, str] = field(default_factory=dict)
    # Settings that hold sockets or files open, by the name that a user is told.
    fixed_at_start: Mapping[str, object] = field(default_factory=dict)

    def restart_for(self, running: "Needs") -> list[str]:
        """What differs from the running config, and cannot be changed by a reload."""
        before = running.fixed_at_start
        return [name for name, part in self.fixed_at_start.items() if part != before.get(name)]


def find_needs(plugins: Sequence[Plugin], discovery: FileDiscovery.Params | None) -> Needs:
    indexes = [plugin for plugin in plugins if isinstance(plugin, PrecisePrefixCache)]
    counters = [plugin.params for plugin in plugins if isinstance(plugin, TokenEstimate)]
    with_source = [params for params in counters if params.has_source]
    # A precise index needs tokens even if no source is named: the servers are then asked.
    tokenizers = with_source or (counters if indexes else [])
    extras = {"zmq": "events"} if indexes else {}
    if any(params.local for params in counters):
        extras |= {"tokenizers": "tokenizer", "jinja2": "tokenizer"}
    return Needs(
        kv_events=indexes,
        listens_for_events=any(each.params.kv_events_config.zmq_endpoint for each in indexes),
        tokenizer=tokenizers[0] if tokenizers else None,
        extras=extras,
        fixed_at_start={
            "file-discovery": discovery,
            "the tokenizer": [(each.engine, each.local, each.model_name) for each in with_source],
            "the precise index": [
                (each.name, each.params.kv_events_config, each.params.indexer_config)
                for each in indexes
            ],
        },
    )
