import asyncio
from random import Random

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import config
from warmroute.core import Request
from warmroute.core.lifecycle.lifecycle import RequestLifecycle
from warmroute.observe.metrics import requests, series
from warmroute.observe.metrics.telemetry import Sources, Telemetry
from warmroute.testing import Router, endpoint

ADAPTERS = [f"lora-{number}" for number in range(2000)]


def used(names, listed=ADAPTERS, by_worker=False):
    router = Router(config("queue-scorer"), [endpoint("a", adapters=listed)])
    sources = Sources(reloads={}, refused_files={}, poll_errors={}, extract_errors={})
    telemetry = Telemetry(router.dispatcher, "", by_worker, sources)
    for name in names:
        telemetry.model(name).began(RequestLifecycle(router.dispatcher, Request(size=100), None))
    return telemetry


def samples(text):
    return [s for family in text_string_to_metric_families(text.decode()) for s in family.samples]


async def requests_by_model(telemetry):
    page = b"".join([piece async for piece in await telemetry.page({0: telemetry.own()})])
    lines = [line for line in page.split(b"\n") if line.startswith(b"llm_d_epp_request_total")]
    return {s.labels["model_name"]: s.value for s in samples(b"\n".join(lines))}


async def test_2000_adapters_each_have_a_series_and_made_up_names_take_none_of_them():
    made_up = [f"x{number}" for number in range(5000)]
    counts = await requests_by_model(used(made_up + ADAPTERS))
    assert counts == dict.fromkeys(made_up[:100] + ADAPTERS, 1) | {"other": 4900}


async def test_names_past_the_cap_share_one_series(monkeypatch):
    monkeypatch.setattr(requests, "MAX_SERIES", 2)
    assert await requests_by_model(used(ADAPTERS[:5])) == {"lora-0": 1, "lora-1": 1, "other": 3}


@pytest.mark.parametrize("workers", [1, 3])
async def test_a_scrape_prints_a_bounded_number_of_series_in_each_turn_of_the_loop(
    workers, monkeypatch
):
    telemetry, printed, lines = used(ADAPTERS, by_worker=workers > 1), [0], series.Histogram.lines

    def counted(*arguments):
        printed[-1] += 1
        return lines(*arguments)

    async def scrape():
        async for _ in await telemetry.page({n: telemetry.own() for n in range(workers)}):
            pass

    monkeypatch.setattr(series.Histogram, "lines", counted)
    task = asyncio.create_task(scrape())
    while not task.done():
        printed.append(0)
        await asyncio.sleep(0)
    await task
    assert sum(printed) == (9 * 2000 + 1) * workers  # The one is the server's.
    assert max(printed) <= 200


def test_a_histogram_reads_as_prometheus_clients_does_whatever_its_labels_hold():
    name, bounds, rng = 'a "b" \\n %d é\n', (0.5, 1, 4), Random(1)
    layout, registry = series.Layout(), CollectorRegistry()
    ours = series.Histogram(layout, "h", bounds, "Text.")
    theirs = Histogram("h", "Text.", ["model"], buckets=bounds, registry=registry).labels(name)
    one = series.Series(layout, {"model": name})
    for value in (0, *bounds, *(rng.uniform(0, 6) for _ in range(50))):
        ours.add(one, value)
        theirs.observe(value)
    row = one.copy()
    ours.add(one, 1)  # Too late for this scrape.
    expected = [s for s in samples(generate_latest(registry)) if s.name != "h_created"]
    assert samples(b"".join(series.pieces(layout, {b"": [row]}))) == expected
