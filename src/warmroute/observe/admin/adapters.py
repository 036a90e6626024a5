"""What `warmroute adapters` and the metrics show of the adapter catalog."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from time import monotonic

from prometheus_client.metrics_core import CounterMetricFamily, Metric

from warmroute.config.adapters import Catalog
from warmroute.core.adapters import AdapterStatus, Controller, Result, VersionStatus
from warmroute.core.fleet.models import unversioned_name
from warmroute.core.lifecycle.result import RequestResult
from warmroute.observe.metrics.plugins import counter
from warmroute.observe.requests.request_log import Facts, version_of

_PREFIX = "warmroute_adapter_"
# Past this, the version that answered least recently loses its series.
MAX_VERSIONS = 4096


class AdapterReport:
    def __init__(self, controller: Controller, catalog: Callable[[], Catalog]) -> None:
        self._controller, self._catalog = controller, catalog
        # By engine-side name.
        self._answers: Counter[str] = Counter()

    def count(self, result: RequestResult) -> None:
        """For each request that has ended."""
        request, answers = result.request, self._answers
        if request.catalog_name and result.answered:
            answers[request.model] = answers.pop(request.model, 0) + 1
            if len(answers) > MAX_VERSIONS:
                del answers[next(iter(answers))]

    def rows(self, only: str) -> list[Facts]:
        """This worker's view of one adapter, or of all if `only` is empty."""
        catalog, known = self._catalog(), self._controller.status(monotonic())
        rows = {each.name: self._row(each) for each in known if only in ("", each.name)}
        for name, trouble in catalog.troubles.items():
            if only in ("", name):
                row = rows.setdefault(name, self._row(_unserved(name)))
                row["last_error"] = trouble
                if row["version"] is None:
                    state = "copying" if name in catalog.changing else "failed"
                    row |= {"state": state, "safe_to_delete": False}
        return [row for _, row in sorted(rows.items())]

    def troubles(self) -> dict[str, str]:
        """Why each adapter that cannot be loaded cannot. A folder being copied is no trouble."""
        catalog = self._catalog()
        unfit = {
            name: why for name, why in catalog.troubles.items() if name not in catalog.changing
        }
        return self._controller.troubles() | unfit

    def metrics(self) -> Iterator[Metric]:
        counters = self._controller.counters
        for name, counts in (("loads", counters.loads), ("unloads", counters.unloads)):
            rows = [([result.value], counts[result.value]) for result in Result]
            yield counter(_PREFIX + name, f"Adapter {name} on servers.", ["result"], rows)
        for name, meaning in (
            ("load_seconds", "Time taken by the loads that succeeded."),
            ("load_waits", "Times that a request waited for its adapter to load."),
            ("load_wait_seconds", "Time that requests waited for their adapters to load."),
            ("slot_waits", "Requests sent to a server whose adapter slots were all taken."),
        ):
            yield CounterMetricFamily(_PREFIX + name, meaning, getattr(counters, name))
        answers = [([unversioned_name(n), version_of(n)], c) for n, c in self._answers.items()]
        meaning = "Requests answered by each version of an adapter."
        yield counter(_PREFIX + "answers", meaning, ["adapter", "version"], answers)

    def _row(self, adapter: AdapterStatus) -> Facts:
        versions = [self._version(each) for each in adapter.versions]
        return {
            "name": adapter.name,
            "state": adapter.state,
            "version": next((v["version"] for v in versions if v["role"] == "serving"), None),
            "path": adapter.path or None,
            "base_model": adapter.base_model or None,
            "servers": adapter.servers,
            "min_copies": adapter.min_copies,
            "requests": adapter.requests,
            "in_flight": adapter.in_flight,
            "last_error": adapter.last_error or None,
            "safe_to_delete": adapter.safe_to_delete,
            "versions": versions,
        }

    def _version(self, version: VersionStatus) -> Facts:
        return {
            "version": version_of(version.engine_name),
            "engine_name": version.engine_name,
            "role": version.role,
            "path": version.path,
            "servers": version.servers,
            "answers": self._answers[version.engine_name],
            "safe_to_delete": version.safe_to_delete,
        }


def merged(workers: Iterable[list[Facts]]) -> list[Facts]:
    """The first worker's rows, with the others' counts and errors. Any can veto a deletion."""
    first, *others = workers
    rows = {row["name"]: row for row in first}
    for other in (row for each in others for row in each if row["name"] in rows):
        row = rows[other["name"]]
        row["requests"] += other["requests"]
        if other["last_error"] and not row["last_error"]:
            row["last_error"] = other["last_error"]
        if (row["state"], other["state"]) in (("idle", "failed"), ("retired", "retiring")):
            row["state"] = other["state"]
        row["safe_to_delete"] &= other["safe_to_delete"]
        theirs = {each["version"]: each for each in other["versions"]}
        for version in row["versions"]:
            if same := theirs.get(version["version"]):
                version["answers"] += same["answers"]
                version["safe_to_delete"] &= same["safe_to_delete"]
    return first


def _unserved(name: str) -> AdapterStatus:
    return AdapterStatus(name, "failed", "", "", "", [], 0, 0, 0, "", False, [])
