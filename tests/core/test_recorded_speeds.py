"""A recording's setup line is worked out between requests."""

import asyncio
import json

from warmroute.config.loader import preset_text
from warmroute.core.lifecycle.result import RequestResult
from warmroute.core.prediction.speeds import model_groups
from warmroute.core.prediction.timing import Slowdown, Work
from warmroute.observe.requests import recorder as recording
from warmroute.testing import Router, endpoint, request


async def test_fitting_the_speeds_lets_other_work_come_in(tmp_path, monkeypatch):
    router = Router(preset_text("default"), [endpoint("a", models=["base"])])
    router.send(request("hello")).finish()
    fit = model_groups(router.dispatcher.scheduler.plugins)["base"].engine_fit

    def observe(steps):
        fit.observe(Slowdown(), Work(steps, 1000 * steps, 100, 0, 0, 0), 2, 0.01 * steps)

    for steps in range(10, 30):
        observe(steps)
    expected = fit.costs()
    monkeypatch.setattr(recording, "SETUP_SECONDS", 0)
    with recording.new_recording(tmp_path / "trace", 10_000) as opened:
        recorder, before = recording.Recorder(opened, router.dispatcher), asyncio.all_tasks()
        recorder.started(sent := request("hello"))
        recorder.ended(RequestResult(sent, 1.0))
        turns = 0
        while asyncio.all_tasks() - before:
            await asyncio.sleep(0)
            observe(500)
            turns += 1
        recorder.close()
    rows = map(json.loads, (tmp_path / "trace").read_text().splitlines())
    meanwhile, at_close = (row["step_seconds"] for row in rows if "step_seconds" in row)
    assert turns >= 10
    assert meanwhile == expected.step != at_close == fit.costs().step
