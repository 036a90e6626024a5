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
_BY_OWNER = {each.owner: each for each in DIALECTS.values() if each.owner}
_OTHER_PAGES = [each.other_page for each in DIALECTS.values() if each.other_page]


def dialect_of(engine: str) -> Dialect:
    """`engine` is a server's `Metrics.engine`."""
    return DIALECTS.get(engine, GENERIC)


def dialect_at(endpoint: Endpoint) -> Dialect:
    """Without metrics, the owner in the list of models still names the engine."""
    engine = endpoint.metrics.engine
    return DIALECTS.get(engine, GENERIC) if engine else _owner_of(endpoint)


def renders_billing_block(endpoint: Endpoint) -> bool:
    return dialect_at(endpoint).renders_billing_block


def may_move_system_messages(endpoint: Endpoint) -> bool:
    return dialect_at(endpoint).may_move_system_messages


def _owner_of(endpoint: Endpoint) -> Dialect:
    first = next(iter((endpoint.models or {}).values()), {})
    return _BY_OWNER.get(str(first.get("owned_by")), GENERIC)


def other_page_at(endpoint: Endpoint, gave_records: bool) -> OtherPage | None:
    """What to read in place of /metrics. `gave_records` is for a server that names no owner."""
    return next(iter(_OTHER_PAGES), None) if gave_records else _owner_of(endpoint).other_page
