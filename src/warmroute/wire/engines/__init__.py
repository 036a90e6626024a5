"""What differs between model servers: one file an engine, found by living in this package."""

import pkgutil
from importlib import import_module

from warmroute.core import Endpoint
from warmroute.wire.engines.dialect import Dialect, OtherPage

# For a server whose metrics are those of no known engine, or have not been read yet.
GENERIC = Dialect("", ())


def _find() -> dict[str, Dialect]:
    # From Z to A, so that vLLM, the commonest, is the first that a page is tried against.
    files = sorted((module.name for module in pkgutil.iter_modules(__path__)), reverse=True)
    found: dict[str, Dialect] = {}
    for file in files:
        for each in vars(import_module(f"{__name__}.{file}")).values():
            if isinstance(each, Dialect) and found.setdefault(each.name, each) is not each:
                raise ValueError(f'{file}.py: another dialect is already named "{each.name}"')
    return found


DIALECTS = _find()
_OTHER_PAGES = [each.other_page for each in DIALECTS.values() if each.other_page]


def dialect_of(engine: str) -> Dialect:
    """`engine` is a server's `Metrics.engine`."""
    return DIALECTS.get(engine, GENERIC)


def dialect_at(endpoint: Endpoint) -> Dialect:
    """Without metrics, the owner in the list of models still names the engine."""
    owners = (str(entry.get("owned_by")) for entry in (endpoint.models or {}).values())
    return dialect_of(endpoint.metrics.engine or next(owners, ""))


def other_page_at(endpoint: Endpoint, gave_records: bool) -> OtherPage | None:
    """What to read in place of /metrics. `gave_records` is for a server that names no owner."""
    first = next(iter((endpoint.models or {}).values()), {})
    fitting = (page for page in _OTHER_PAGES if gave_records or page.owner == first.get("owned_by"))
    return next(fitting, None)
