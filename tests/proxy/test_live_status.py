"""The dashboard's figures while requests are still running, in virtual time and across workers."""

import pickle
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from warmroute.config.loader import preset_text
from warmroute.config.settings import Settings
from warmroute.core import Refusal, Usage
from warmroute.core.api.hold import Hold
from warmroute.core.fleet.readiness import Readiness
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.observe.metrics.servers import ServerMetrics
from warmroute.observe.metrics.usage import UsageMetrics
from warmroute.observe.requests.early_refusals import EarlyRefusals
from warmroute.observe.requests.request_log import RequestLog
from warmroute.observe.status import status
from warmroute.observe.status.reporter import Reporter
from warmroute.observe.status.window import STEP_SECONDS
from warmroute.testing import Router, endpoint, request

START = 1000.0
STATES = ("running", "waiting", "answered", "failed", "abandoned", "rejected")


class Worker:
    """The test plays its front end and its servers."""

    def __init__(self, models):
        servers = [endpoint(name, models=[model]) for name, model in models.items()]
        self.router = Router(preset_text("round-robin"), servers, now=START)
        self.log = RequestLog(10)
        self.reporter = Reporter(self.log, self.router.dispatcher)
        self.early = EarlyRefusals(self.log, UsageMetrics())

    def send(self, team="", model="base", **fields):
        call = self.router.send(request("hi", model, team=team, stream=True, **fields))
        self.log.started(call.flight)
        return call

    def unsent(self, team, model):
        flight = RequestLifecycle(self.router.dispatcher, request("hi", model, team=team), None)
        flight.request.arrived_at = self.router.now
        self.log.started(flight)
        return flight

    def end(self, flight, error="", blames_client=False):
        flight.error, flight.refused_for_client = error, blames_client
        flight.cancel(self.router.now)
        self.log.ended(flight, flight.result(self.router.now))

    def answer(self, call, tokens=None):
        call.finish(Usage(1, tokens))
        self.end(call.flight)


class World:
    def __init__(self, monkeypatch, workers, models):
        self.workers = [Worker(models) for _ in range(workers)]
        self.first = first = self.workers[0].router
        for clock in ("monotonic", "time"):
            monkeypatch.setattr(status, clock, lambda: first.now)
        self.metrics = ServerMetrics(first.fleet)
        first.dispatcher.ledger.listen(self.metrics)
        readiness = Readiness(first.fleet)
        self.status = status.Status(
            first.dispatcher, self.metrics, Settings(), workers, {}, readiness
        )

    def step(self):
        for worker in self.workers:
            worker.router.advance(STEP_SECONDS)
        reports = [worker.reporter.take(self.first.now) for worker in self.workers]
        self.status.add(pickle.loads(pickle.dumps(reports)))
        self.metrics.tick(self.first.now)

    def problems(self, key="troubles"):
        found = self.status.alerts()[key]
        return {each["title"]: each for each in found if each["severity"] != "notice"}


@pytest.mark.parametrize("seed", range(6))
def test_every_request_counts_once_in_each_table(seed, monkeypatch):
    rng = Random(seed)
    world = World(monkeypatch, 1 + seed % 3, {"a": "base", "b": "base", "c": "other"})
    # By request: its model, team, server and state. Running ones also have a worker and a call.
    truth, running = [], []

    def arrive(worker):
        team, model = rng.choice("xyz"), rng.choice(["base", "other"])
        way = rng.choice(["sent", "sent", "sent", "waiting", "limited", "wrong key"])
        if way == "wrong key":
            worker.early.add(Refusal(401, "invalid_api_key", ""), b"/v1/completions", {}, "")
            truth.append(["", "", "", "rejected"])
        elif way == "limited":
            worker.end(worker.unsent(team, model), "rate_limit_exceeded", True)
            truth.append([model, team, "", "rejected"])
        elif way == "waiting":
            flight = worker.unsent(team, model)
            worker.router.dispatcher.admission.wait(flight, Hold(1e9), None, worker.router.now)
            truth.append([model, team, "", "waiting"])
        else:
            call = worker.send(team, model, ttft_target=rng.choice([0, 1]))
            truth.append([model, team, call.endpoint, "running"])
            running.append((truth[-1], worker, call))

    for _ in range(8):
        for _ in range(rng.randrange(20)):
            arrive(rng.choice(world.workers))
        for _ in range(rng.randrange(len(running) + 1)):
            row, worker, call = running.pop(rng.randrange(len(running)))
            errors = {"failed": "500", "abandoned": "client_closed", "rejected": "400"}
            row[3] = rng.choice(["answered", *errors])
            if row[3] == "answered":
                worker.answer(call)
            else:
                worker.end(call.flight, errors[row[3]])
        world.step()
        shown = world.status.everything(())
        servers = [each["counts"] | {"name": each["name"]} for each in shown["servers"]]
        tables = shown["models"], shown["teams"], [*servers, shown["serverless"] | {"name": ""}]
        for column, rows in enumerate(tables):
            counted = Counter({(row["name"], s): row[s] for row in rows for s in STATES})
            assert counted == Counter((each[column], each[3]) for each in truth)
            assert all(row["requests"] == sum(row[state] for state in STATES) for row in rows)
        assert shown["total"]["requests"] == len(truth)


class Streams:
    """Steady traffic of streams that make 50 tokens a second, unless their server is slowed."""

    def __init__(self, world, tokens, patience_seconds=1e9):
        self.world, self.tokens, self.patience = world, tokens, patience_seconds
        self.speeds, self.tokens_per_event, self.open = {}, {}, []

    def run(self, seconds, **arrivals_by_team):
        """The last worker takes them all, so the first knows of them only from its reports."""
        worker = self.world.workers[-1]
        for _ in range(int(seconds / STEP_SECONDS)):
            for team, count in arrivals_by_team.items():
                for call in (worker.send(team).first_token() for _ in range(count)):
                    call.legs[0].progress = SimpleNamespace(events=1, tokens=1)
                    self.open.append(call)
            for call in list(self.open):
                self._move(worker, call)
            self.world.step()

    def _move(self, worker, call):
        progress = call.legs[0].progress
        if progress.tokens >= self.tokens:
            worker.answer(call, progress.tokens)
        elif worker.router.now - call.flight.request.arrived_at >= self.patience:
            worker.end(call.flight, "client_closed")
        else:
            tokens = int(50 * STEP_SECONDS * self.speeds.get(call.endpoint, 1))
            progress.tokens += tokens
            progress.events += tokens // self.tokens_per_event.get(call.endpoint, 1)
            return
        self.open.remove(call)


THREE = dict.fromkeys("abc", "base")


@pytest.mark.parametrize(("workers", "patience"), [(1, 20), (1, 1e9), (2, 20)])
def test_a_slow_server_is_named_from_its_streams_with_the_time_it_began(
    workers, patience, monkeypatch
):
    world = World(monkeypatch, workers, THREE)
    streams = Streams(world, 500, patience)
    streams.run(30, chat=3)
    assert not world.problems()
    streams.speeds["b"], slowed_at = 0.1, world.first.now
    streams.run(10, chat=3)
    slow = world.problems()["Server b is slow"]
    assert slow["since"] == pytest.approx(slowed_at, abs=STEP_SECONDS)
    assert "10.0 times as long" in slow["detail"]
    # It gets no more requests, and those that it had are given up. It has not become fast by that.
    streams.run(30)
    assert world.problems()["Server b is slow"]["since"] == slow["since"]
    streams.speeds["b"] = 1
    streams.run(14, chat=3)
    assert "Server b is slow" not in world.problems()
    assert world.problems("ended")["Server b was slow"]["detail"].startswith("It took ")


def test_a_server_that_puts_ten_tokens_in_an_event_is_not_slow(monkeypatch):
    world = World(monkeypatch, 1, THREE)
    streams = Streams(world, 300)
    streams.tokens_per_event["b"] = 10
    streams.run(30, chat=3)
    assert not world.problems()


def test_a_flood_is_named_with_its_start_and_for_as_long_as_it_lasts(monkeypatch):
    world = World(monkeypatch, 2, THREE)
    streams = Streams(world, 200)
    streams.run(20, chat=3)
    began_at = world.first.now
    for _ in range(10):
        for worker in world.workers:
            for _ in range(8):
                worker.send("batch")
        streams.run(2, chat=3)
    flood = world.problems()["Team batch is flooding model base"]
    assert flood["since"] == began_at and flood["detail"].startswith("It has 160 of the 166 ")
    streams.run(120, chat=3)
    assert [title for title in world.problems() if "Team" in title] == [flood["title"]]


def test_a_team_whose_requests_pile_up_on_a_slow_fleet_is_not_blamed(monkeypatch):
    world = World(monkeypatch, 1, THREE)
    streams = Streams(world, 200, patience_seconds=16)
    streams.run(120, chat=4)
    streams.speeds = dict.fromkeys(THREE, 0.1)
    streams.run(60, chat=4)
    assert len(streams.open) > 30
    assert [each for each in world.problems() if "Server" not in each] == [
        "Model base is losing clients"
    ]


def test_a_burst_that_the_servers_cope_with_is_no_flood(monkeypatch):
    world = World(monkeypatch, 1, THREE)
    Streams(world, 5000).run(10, batch=20)
    assert not world.problems()


@pytest.mark.parametrize("is_background", [True, False])
def test_a_long_queue_shows_as_waiting_and_is_no_problem_if_it_is_background_work(
    is_background, monkeypatch
):
    world = World(monkeypatch, 1, THREE)
    (worker,) = world.workers
    for _ in range(100):
        flight = worker.unsent("batch", "base")
        flight.request.is_background = is_background
        worker.router.dispatcher.admission.wait(flight, Hold(1e9), None, worker.router.now)
    Streams(world, 200).run(20, chat=3)
    teams = {team["name"]: team for team in world.status.everything(())["teams"]}
    assert teams["batch"]["waiting"] == teams["batch"]["requests"] == 100
    problems = {"Team batch is flooding model base", "Model base has stuck requests"}
    assert set(world.problems()) == (set() if is_background else problems)
