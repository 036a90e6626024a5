"""Which base model and which adapter a request's `model` stands for."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from warmroute.core.api.records import Endpoint

# A base model and an adapter. Either is empty if there is none, or if it is not known.
Meaning = tuple[str, str]

# It has no colon, which SGLang splits at, and no comma, which vLLM's metrics join names with.
_VERSION_SUFFIX = re.compile(r"--wr[0-9a-f]{12}")
_SUFFIX_LENGTH = 16
# Of names whose servers have left. Far more than a fleet loses at once; the oldest are forgotten.
MAX_DEPARTED = 10_000


def versioned_name(name: str, version: str) -> str:
    """What engines call one version of a catalog adapter. Every release must agree on it."""
    return f"{name}--wr{xxh3_64_hexdigest(version.encode('utf-8', 'surrogatepass'))[:12]}"


def unversioned_name(engine_name: str) -> str:
    """The adapter's name in the catalog, or "" if `versioned_name` did not make this."""
    name, suffix = engine_name[:-_SUFFIX_LENGTH], engine_name[-_SUFFIX_LENGTH:]
    return name if _VERSION_SUFFIX.fullmatch(suffix) else ""


def parent_of(entry: Mapping[str, Any]) -> str:
    """The base model of an entry of /v1/models that is an adapter, or else nothing."""
    return str(entry.get("parent") or "")


class ModelNames:
    """Holds only names that servers or the catalog gave, so clients cannot grow it."""

    def __init__(self) -> None:
        self.meanings: dict[str, Meaning] = {}
        # The names of the catalog's adapters and of their versions.
        self.catalog: dict[str, Meaning] = {}
        # Names that a server listed, and that none lists now, oldest first.
        self.departed: dict[str, Meaning] = {}
        # By server, the adapters that it lists.
        self.adapters: dict[Endpoint, dict[str, Meaning]] = {}

    def note_leaving(self, endpoint: Endpoint, names: Iterable[str]) -> None:
        """Call `rebuild` next, which forgets those that other servers still list."""
        adapters = self.adapters.get(endpoint, {})
        for name in names:
            if not unversioned_name(name):
                self.departed[name] = adapters.get(name, (name, ""))

    def read_list(self, endpoint: Endpoint) -> bool:
        """Whether its adapters have changed. Call `rebuild` if they have."""
        before, listed = self.adapters.get(endpoint), endpoint.models or {}
        adapters = self.adapters[endpoint] = {
            name: (parent if isinstance(parent, str) else "", name)
            for name, entry in listed.items()
            if (parent := entry.get("parent"))
        }
        endpoint.base_models = tuple(name for name in listed if name not in adapters)
        return adapters != before

    def rebuild(self, endpoints: Iterable[Endpoint], listed: set[str]) -> None:
        """A list outranks a scrape, and one server that names a parent outranks those without."""
        departed = [each for each in self.departed.items() if each[0] not in listed]
        self.departed = dict(departed[-MAX_DEPARTED:])
        self.adapters = {e: self.adapters.get(e, {}) for e in endpoints}
        adapters: dict[str, Meaning] = {}
        for found in self.adapters.values():
            adapters |= found
        self.meanings = {
            **{f"{b}:{a}": (b, a) for b, a in adapters.values() if b and ":" not in b},
            **{a: ("", a) for e in self.adapters for a in e.metrics.running_adapters},
            **{name: (name, "") for name in listed},
            **adapters,
            **self.catalog,
        }

    def split(self, model: str) -> tuple[str, str]:
        """As SGLang does: after a base model's whole name, or else at the first colon."""
        base, _, adapter = model.rpartition(":")
        if not self.is_base(base):
            base, _, adapter = model.partition(":")
        return base, adapter

    def is_base(self, name: str) -> bool:
        """Whether a server lists it as a base model, or did."""
        return (self.meanings.get(name) or self.departed.get(name)) == (name, "")

    def guess(self, model: str) -> Meaning:
        """For a name that is not in `meanings`.

        SGLang reads all after the first colon as an adapter. Other engines have colons in plain
        names, such as llama3:8b, so one of the two halves must be known.
        """
        base, adapter = self.split(model)
        if adapter and (base in self.meanings or adapter in self.meanings):
            parent, _ = self.meanings.get(adapter, ("", ""))
            return (parent if parent not in ("", adapter) else base), adapter
        return "", ""
