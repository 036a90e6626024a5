"""Everything that the dashboard shows besides requests, as `/debug/status` gives it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from time import monotonic, time

from warmroute.config.settings import Settings
from warmroute.core.fleet.models import parent_of, unversioned_name
from warmroute.core.fleet.readiness import Readiness
from warmroute.core.lifecycle.dispatcher import Dispatcher
from warmroute.observe.metrics.servers import ServerMetrics
from warmroute.observe.requests.request_log import Facts
from warmroute.observe.status.alerts import Alert, find, is_strained, told
from warmroute.observe.status.floods import Floods
from warmroute.observe.status.onsets import Onsets
from warmroute.observe.status.snapshot import Server, Snapshot, survey
from warmroute.observe.status.tally import Tally
from warmroute.observe.status.window import NOW_STEPS, Report, Window
from warmroute.plugins.producers.lora_placement import LoraPlacement

VERSION = 1
_ALERT_FIELDS = ("severity", "subject", "kind", "names", "title", "detail", "since", "until")


class Status:
    def __init__(
        self,
        dispatcher: Dispatcher,
        servers: ServerMetrics,
        settings: Settings,
        workers: int,
        refused_files: Mapping[Path, tuple[str, str]],
        readiness: Readiness,
    ) -> None:
        self.window = Window()
        # The names in the teams file, so that a team without traffic is listed too.
        self.team_names: Sequence[str] = ()
        self._dispatcher, self._servers, self._settings = dispatcher, servers, settings
        self._workers, self._refused_files = workers, refused_files
        self._readiness = readiness
        self._onsets, self._floods = Onsets(), Floods()
        self._started_at = time()

    def add(self, reports: Sequence[Report]) -> None:
        """Once a step, with or without a reader, so that each alert is dated."""
        window, now = self.window, monotonic()
        window.add(reports, self._dispatcher.fleet.endpoints, now)
        self._note_paces(reports, now)
        snapshot = self._survey()
        strained = {model.name for model in snapshot.models if is_strained(model)}
        self._floods.follow(snapshot.step, strained, window.last(1, now).seconds, time())
        self._judge(snapshot)

    def alerts(self) -> Facts:
        return self._alerts(self._judge(self._survey()))

    def everything(self, catalog: Sequence[Facts]) -> Facts:
        """`catalog` has the rows of `/admin/adapters`."""
        snapshot, window, settings = self._survey(), self.window, self._settings
        teams = {name: Tally() for name in self.team_names} | snapshot.teams
        return self._alerts(self._judge(snapshot)) | {
            "started_at": self._started_at,
            "step_seconds": window.step_seconds,
            "now_seconds": NOW_STEPS * window.step_seconds,
            "window_seconds": snapshot.window_seconds,
            "ttft_target_ms": settings.ttft_target_ms or None,
            "tpot_target_ms": settings.tpot_target_ms or None,
            "now": window.figures(window.last(NOW_STEPS, monotonic())),
            "history": list(window.points),
            "total": snapshot.total.columns(),
            "servers": list(map(_server, snapshot.servers)),
            "serverless": snapshot.serverless.columns(),
            "models": [
                {"name": each.name, "pools": each.pools, "sessions": each.sessions}
                | each.tally.columns()
                for each in snapshot.models
            ],
            "teams": [
                {"name": name} | each.columns() for name, each in teams.items() if any(teams)
            ],
            "adapters": self._adapters(catalog, snapshot.adapter_troubles),
        }

    def _note_paces(self, reports: Sequence[Report], now: float) -> None:
        """Each worker sees only its own streams."""
        for server_id, endpoint in self._dispatcher.fleet.endpoints.items():
            if paces := [each.paces[server_id] for each in reports if server_id in each.paces]:
                seconds = median(pace.seconds_per_event for pace in paces)
                began_at = now - min(pace.span_seconds for pace in paces)
                self._servers.saw_streams(
                    endpoint, seconds, began_at, now, self.window.step_seconds
                )

    def _survey(self) -> Snapshot:
        snapshot = survey(self._dispatcher, self.window, self._servers, monotonic())
        snapshot.refused_files = {str(path): why for path, why in self._refused_files.items()}
        snapshot.silent_workers = self._workers - len(self.window.reports)
        snapshot.is_draining = self._readiness.draining
        return snapshot

    def _judge(self, snapshot: Snapshot) -> list[Alert]:
        snapshot.floods, now = self._floods.found, time()
        return self._onsets.update(find(snapshot, now), now)

    def _alerts(self, current: Sequence[Alert]) -> Facts:
        troubles, ended = (
            [{name: getattr(alert, name) for name in _ALERT_FIELDS} for alert in alerts]
            for alerts in (told(current), self._onsets.ended())
        )
        return {"version": VERSION, "time": time(), "troubles": troubles, "ended": ended}

    def _adapters(self, catalog: Sequence[Facts], errors: Mapping[str, str]) -> list[Facts]:
        """Those of the catalog, those that servers list, and those that they are seen to run."""
        homes = self._homes()
        bases: Facts = dict.fromkeys(homes)
        for endpoint in self._dispatcher.fleet.endpoints.values():
            listed = endpoint.models or {}
            bases |= {name: parent_of(listed[name]) for name in listed.keys() - bases.keys()}
        rows = {}
        for name, base in bases.items():
            if (base or name in homes) and not unversioned_name(name):
                where = homes.get(name, {})
                state = "ready" if where else "idle"
                rows[name] = _adapter(name, state, list(where), sum(where.values()), None)
        for each in catalog:
            name, error = each["name"], errors.get(each["name"])
            rows[name] = _adapter(name, each["state"], each["servers"], each["in_flight"], error)
            rows[name]["estimated"] = False
        return list(rows.values())

    def _homes(self) -> dict[str, dict[str, int]]:
        """By adapter, then by server in service: the requests in flight where it is loaded."""
        dispatcher = self._dispatcher
        trackers = [p for p in dispatcher.scheduler.plugins if isinstance(p, LoraPlacement)]
        homes = defaultdict[str, dict[str, int]](dict)
        for endpoint in dispatcher.fleet.healthy:
            loaded = dict.fromkeys(endpoint.metrics.running_adapters, 0)
            if trackers and (placement := trackers[0].placements.get(endpoint)):
                loaded = dict.fromkeys(placement.loaded, 0) | placement.active
            for name, in_flight in loaded.items():
                homes[name][endpoint.name] = in_flight
        return dict(homes)


def _adapter(name: str, state: str, servers: list[str], in_flight: int, error: str | None) -> Facts:
    return {
        "name": name,
        "state": state,
        "servers": servers,
        "in_flight": in_flight,
        "error": error,
        # Engines do not say which adapters they hold, so only the catalog's are known.
        "estimated": True,
    }


def _server(server: Server) -> Facts:
    facts = dict(vars(server))
    facts["counts"] = facts.pop("tally").columns()
    return facts
