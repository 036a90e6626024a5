"""What the router concludes from a server's health check and pages."""

import asyncio
from time import monotonic

import pytest

from tests.harness import FIXTURES, PROMPT, STREAM_HEAD, TOKEN, chunk, hang, post, reply, until
from warmroute.backends import monitor
from warmroute.backends.pages import redirect_target
from warmroute.config.endpoints import from_urls
from warmroute.core.api.health_state import State
from warmroute.net.client import Failure, FetchError
from warmroute.wire import engine_metrics

NO_ANSWER = b""


def page(running=0, more=b""):
    return reply(
        body=b"vllm:num_requests_waiting 0\nvllm:num_requests_running %d\n" % running + more
    )


def asked(server, path):
    return sum(check.start.split()[1] == path for check in server.checks)


async def checks(server, count, path="/health"):
    target = asked(server, path) + count
    await until(lambda: asked(server, path) >= target)


def sleep_lines(awake, offloaded=0, discarded=0):
    states = {"awake": awake, "weights_offloaded": offloaded, "discard_all": discarded}
    line = 'vllm:engine_sleep_state{{engine="0",model_name="m",sleep_state="{}"}} {}.0\n'
    return "".join(line.format(*pair) for pair in states.items()).encode()


SLEEP = {  # the lines, asleep, cache discarded
    "not reported": (b"", False, False),
    "awake": (sleep_lines(1), False, False),
    "level 0": (sleep_lines(0), True, False),
    "level 1": (sleep_lines(0, offloaded=1), True, True),
    "level 2": (sleep_lines(0, discarded=1), True, True),
}


@pytest.mark.parametrize(("lines", "asleep", "discarded"), SLEEP.values(), ids=SLEEP)
def test_sleep_and_generated_tokens_are_read(lines, asleep, discarded):
    tokens = b"vllm:num_requests_running 0\nvllm:generation_tokens_total 7.0\n"
    metrics = engine_metrics.read(tokens + lines)
    assert (metrics.asleep, metrics.cache_discarded) == (asleep, discarded)
    assert metrics.generated_tokens == 7


def test_llama_cpp_s_token_count_is_not_taken_for_progress():
    """It moves only when a request ends, so a long reply would look like a hang."""
    metrics = engine_metrics.read((FIXTURES / "llama-cpp-metrics.txt").read_bytes())
    assert metrics.engine and metrics.generated_tokens is None


@pytest.mark.parametrize("key", ["is_sleeping", "is_paused"])
async def test_a_paused_engine_gets_nothing_until_it_resumes(lab, key):
    paused, other = await lab.scripted(), await lab.scripted()
    paused.pages |= {"/metrics": page(), f"/{key}": reply(body=b'{"%b":false}' % key.encode())}
    router = await lab.router(paused, other)
    paused.pages[f"/{key}"] = reply(body=b'{"%b":true}' % key.encode())
    await until(lambda: router.endpoints[0].health.state is State.ASLEEP)
    assert [(await router.post()).status for _ in range(6)] == [200] * 6
    assert not paused.requests
    paused.pages[f"/{key}"] = reply(body=b'{"%b":false}' % key.encode())
    await until(lambda: router.endpoints[0].healthy)


async def test_a_missing_route_is_asked_for_once(lab):
    server = await lab.scripted()
    server.pages["/metrics"] = page()
    await lab.router(server)
    await checks(server, 5)
    assert asked(server, "/is_sleeping") == asked(server, "/is_paused") == 1


@pytest.mark.parametrize(("running", "stays"), [(0, True), (1, False)], ids=["idle", "stuck"])
async def test_metrics_decide_when_the_health_check_times_out(lab, running, stays):
    server = await lab.scripted()
    server.pages["/metrics"] = page(running, b"vllm:generation_tokens_total 5\n")
    quick = {"refresh_metrics_interval": 0.02, "metrics_staleness_threshold": 0.08}
    router = await lab.router(server, health_timeout=0.12, **quick)
    server.pages["/health"] = NO_ANSWER
    await checks(server, 5)
    assert router.endpoints[0].healthy == stays


async def test_a_server_that_streams_is_not_condemned_by_a_silent_health_check(lab):
    async def script(request, reader, writer):
        writer.write(STREAM_HEAD)
        target = asked(server, "/health") + 6
        while asked(server, "/health") < target:
            writer.write(chunk(TOKEN))
            await asyncio.sleep(0.01)
        writer.write(chunk(b"data: [DONE]\n\n") + chunk(b""))

    server = await lab.scripted(script)
    router = await lab.router(server, health_timeout=0.3)
    server.pages["/health"] = NO_ANSWER
    assert b"error" not in (await router.post(PROMPT | {"stream": True})).body
    assert router.endpoints[0].healthy


async def test_sglang_is_asked_whether_it_is_ready(lab):
    server = await lab.scripted()
    server.pages |= {"/metrics": reply(body=b"sglang:num_running_reqs 1\n"), "/ready": reply()}
    router = await lab.router(server)
    await checks(server, 1, "/ready")
    before = asked(server, "/health")
    server.pages["/ready"] = reply(503)
    await until(lambda: not router.endpoints[0].healthy)
    assert asked(server, "/health") == before


async def test_sglang_without_that_route_gets_longer_for_its_health_check(lab):
    server = await lab.scripted()
    server.pages["/metrics"] = reply(body=b"sglang:num_running_reqs 1\n")
    router = await lab.router(server, health_timeout=0.05, refresh_metrics_interval=0.05)
    await until(lambda: asked(server, "/ready"))
    server.pages["/health"] = NO_ANSWER
    await checks(server, 10, "/metrics")
    assert router.endpoints[0].healthy


async def test_our_own_trouble_is_not_the_server_s(lab, monkeypatch):
    router, failures = await lab.router(await lab.scripted()), []

    async def no_descriptors(*_):
        failures.append(monotonic())
        raise FetchError(Failure.LOCAL)

    monkeypatch.setattr(monitor, "fetch", no_descriptors)
    await until(lambda: len(failures) > 2 * monitor.FAILED_CHECKS_TO_EJECT)
    assert router.endpoints[0].healthy


async def test_metrics_are_found_behind_a_redirect(lab):
    server = await lab.scripted()
    server.pages |= {"/metrics": reply(307, lines=b"location: /metrics/\r\n"), "/metrics/": page(3)}
    router = await lab.router(server, refresh_metrics_interval=0.02)
    await checks(server, 4, "/metrics/")
    assert router.endpoints[0].metrics.running == 3
    assert asked(server, "/metrics") == 2


async def test_a_redirect_to_another_server_is_not_followed(lab, caplog):
    server, other = await lab.scripted(), await lab.scripted()
    server.pages["/metrics"] = reply(307, lines=b"location: %b/metrics\r\n" % other.url.encode())
    await lab.router(server)
    await until(lambda: "a redirect that leaves the server" in caplog.text)
    assert not other.checks


REDIRECTS = {
    b"metrics/": b"/metrics/",
    b"/a/m?x=1": b"/m?x=1",
    b"http://gpu/a/metrics/": b"/metrics/",
    b"/b/metrics": b"",
    b"https://gpu:80/a/metrics": b"",
    b"//gpu:81/a/metrics": b"",
    b"http://other/a/metrics": b"",
    b"http://gpu:x/a/metrics": b"",
    b"/a/two words": b"",
    b"": b"",
}


@pytest.mark.parametrize(("location", "target"), REDIRECTS.items())
def test_where_a_redirect_may_lead(location, target):
    assert redirect_target("http://gpu:80/a", b"/metrics", location) == target


async def test_a_removed_server_is_watched_and_shown_until_its_last_request_ends(lab):
    server = await lab.scripted(hang)
    router = await lab.router(server)
    _, writer = await router.connect()
    writer.write(post())
    await until(lambda: server.open_requests)
    router.runtime.set_endpoints([])
    await checks(server, 3)
    (shown,) = (await router.get("/debug/endpoints", True)).json["endpoints"]
    assert (shown["state"], shown["in_flight"]) == ("removed", 1)
    assert await router.metric("llm_d_epp_inflight_requests") == 1
    assert await router.metric("warmroute_endpoint_state", state="removed") == 1
    writer.close()
    await until(lambda: not router.runtime.views.endpoints())
    await until(lambda: not server._writers)


async def test_a_quiet_server_is_scraped_without_waiting_for_its_interval(lab):
    server = await lab.scripted()
    server.pages["/metrics"] = page(1)
    router = await lab.router(server, refresh_metrics_interval=3600)
    await until(lambda: router.endpoints[0].scraped_at)
    router.runtime.connections.hurry(router.endpoints[0])
    await until(lambda: asked(server, "/metrics") >= 3)


async def test_work_that_only_another_worker_hears_is_a_sign_of_life(lab):
    server = await lab.scripted()
    router = await lab.router(wait=False, health_timeout=0.05)

    async def second_worker(question):
        return {1: monotonic()}

    views = router.runtime.views
    views.ask_others, router.runtime.connections.heard_at = second_worker, views.heard_at
    server.pages["/health"] = NO_ANSWER
    router.runtime.set_endpoints(from_urls([server.url]))
    await checks(server, 5)
    assert router.endpoints[0].healthy
