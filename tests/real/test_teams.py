"""Teams over replicas that share through real Valkey, in real vLLM's cache, and in the chart."""

import json
import threading
import time
import urllib.error
from contextlib import ExitStack

import pytest

from tests import processes
from tests.real import servers
from tests.real.cluster import rendered, valkey

TOKENS_A_MINUTE = 120_000
FILE = f"""version: 1
teams:
- {{name: search, keys: [search-key], tokensPerMinute: {TOKENS_A_MINUTE}}}
- {{name: free, keys: [free-key, leaked-key]}}
"""


@pytest.fixture
def stack(tmp_path):
    with ExitStack() as stack:
        stack.fleet = stack.enter_context(processes.fleet(2, "--speed", 4))
        stack.store = stack.enter_context(valkey())
        stack.file = tmp_path / "teams.yaml"
        stack.file.write_text(FILE)
        flags = ["--store", stack.store.url, "--teams-file", stack.file]
        stack.replicas = one, two = [
            stack.enter_context(
                processes.router(
                    stack.fleet.urls, *flags, "--workers", workers, env=processes.STORE_KEY
                )
            )
            for workers in (1, 2)
        ]
        one.wait_until(
            lambda: (one.metric("warmroute_peers"), two.metric("warmroute_peers")) == (2, 4)
        )
        yield stack


def ask(router, key, words=1, tokens=1):
    """The status, and the tokens that the engine counted or the Retry-After."""
    body = {"model": "base", "prompt": f"{time.time()} " + "word " * words, "max_tokens": tokens}
    try:
        page = processes.fetch(router.url + "/v1/completions", body, headers={"x-api-key": key})
    except urllib.error.HTTPError as error:
        with error:
            return error.code, int(error.headers.get("retry-after", 0))
    return 200, json.loads(page)["usage"]["total_tokens"]


def share_of_rate(routers, seconds):
    """Twelve clients that ignore Retry-After, and together ask for many times the rate."""
    served, until = [], time.monotonic() + seconds

    def client(number):
        while time.monotonic() < until:
            status, tokens = ask(routers[number % len(routers)], "search-key", 60 * number, 100)
            if status == 200:
                served.append(tokens)
            time.sleep(0.1)

    threads = [threading.Thread(target=client, args=(number,)) for number in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(served) / (TOKENS_A_MINUTE * seconds / 60)


def test_two_replicas_hold_a_team_within_a_tenth_of_its_rate(stack):
    # The first minute includes what an idle team has saved up.
    first, later = share_of_rate(stack.replicas, 60), share_of_rate(stack.replicas, 20)
    print(f"share of the rate: {first:.3f} in the first minute, {later:.3f} after it")
    assert [first, later] == pytest.approx([1, 1], rel=0.1)
    assert ask(stack.replicas[0], "free-key")[0] == 200


def test_retry_after_from_one_replica_holds_at_the_other(stack):
    one, two = stack.replicas
    assert ask(one, "search-key", words=14_000)[0] == 200
    status, wait = ask(two, "search-key")
    assert status == 429 and wait > 1
    time.sleep(wait)
    assert ask(one, "search-key")[0] == 200


def test_each_replica_keeps_to_its_half_of_the_limit_when_the_store_is_lost(stack):
    one = stack.replicas[0]
    stack.store.kill()
    one.wait_until(lambda: "no store at" in one.output and not one.metric("warmroute_peers"))
    share_of_rate([one], 3)
    assert share_of_rate([one], 30) == pytest.approx(0.5, rel=0.1)


def test_a_removed_key_stops_working_everywhere_within_three_seconds(stack):
    def statuses(key):  # Each request is a new connection, which any worker may take.
        return {ask(router, key)[0] for router in stack.replicas for _ in range(10)}

    assert statuses("leaked-key") == {200}
    stack.file.write_text(FILE.replace(", leaked-key", ""))
    removed_at = time.monotonic()
    stack.replicas[0].wait_until(lambda: statuses("leaked-key") == {401}, timeout=3)
    print(f"the key stopped working after {time.monotonic() - removed_at:.2f} s")
    assert statuses("free-key") == {200}


SHARING = """version: 1
teams:
- {name: first, keys: [first-key]}
- {name: second, keys: [second-key]}
- {name: open, keys: [open-key], shareCache: true}
- {name: also-open, keys: [also-open-key], shareCache: true}
"""


@pytest.fixture(scope="module")
def vllm():
    with servers.vllm(1) as (engine,):
        yield engine


def cached_tokens(router, team, path, text, **more):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    body = {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
    }.get(path, chat) | {"model": servers.MODEL, **more}
    page = processes.fetch(
        router.url + path, body, headers={"x-api-key": f"{team}-key"}, timeout=200
    )
    usage = json.loads(page)["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


@pytest.mark.parametrize(
    "path",
    ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/invocations"],
)
def test_a_team_gets_no_cached_tokens_from_another_s_prompt(vllm, tmp_path, path):
    (file := tmp_path / "teams.yaml").write_text(SHARING)
    processes.fetch(vllm.url + "/reset_prefix_cache", {})
    text = "The plan for the next quarter is a secret. " * 12

    def hits(router, team, **more):
        return cached_tokens(router, team, path, text, **more)

    with processes.router([vllm.url], "--teams-file", file) as router:
        cold = [hits(router, team) for team in ("first", "second", "open")]
        cold += [hits(router, team, cache_salt="same") for team in ("first", "second")]
        assert cold == [0] * 5
        whole = hits(router, "first")
        assert whole >= 96
        assert hits(router, "second", cache_salt="same") == whole
        assert hits(router, "also-open") == whole
    with processes.router([vllm.url], "--teams-file", file) as restarted:
        assert hits(restarted, "first") == whole
    print(f"{path}: {whole} cached for the same team, {cold} for teams that had not sent it")


def test_the_chart_takes_the_teams_and_the_metrics_token_from_secrets():
    values = {"teams": {"secret": "teams"}, "metricsToken": {"secret": "scrape"}}
    values |= {"pool": {"name": "pool"}, "serviceMonitor": {"enabled": True}}
    objects = rendered(values)
    pod = objects["Deployment", "router"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = dict(arg.partition("=")[::2] for arg in container["args"])
    folder, _, file = flags["--teams-file"].rpartition("/")
    (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == folder)
    assert {"name": mount["name"], "secret": {"secretName": "teams"}} in pod["volumes"]
    assert file == "teams.yaml" and "subPath" not in mount  # A subPath is never updated.
    token = {"name": "scrape", "key": "token"}
    variable = {"name": "WARMROUTE_METRICS_TOKEN", "valueFrom": {"secretKeyRef": token}}
    assert variable in container["env"]
    (scrape,) = objects["ServiceMonitor", "router"]["spec"]["endpoints"]
    assert scrape["authorization"] == {"credentials": token}
