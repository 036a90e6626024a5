"""Teams over replicas that share through real Valkey, and the chart's Secrets."""

import json
import threading
import time
import urllib.error
from contextlib import ExitStack

import pytest
import yaml

from tests import processes
from tests.real.cluster import render, valkey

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


def test_the_limit_goes_on_in_each_replica_when_the_store_is_lost(stack):
    one = stack.replicas[0]
    stack.store.kill()
    one.wait_until(lambda: "no store at" in one.output)
    share_of_rate([one], 3)
    assert share_of_rate([one], 15) == pytest.approx(1, rel=0.1)


def test_a_removed_key_stops_working_everywhere_within_three_seconds(stack):
    def statuses(key):  # Each request is a new connection, which any worker may take.
        return {ask(router, key)[0] for router in stack.replicas for _ in range(10)}

    assert statuses("leaked-key") == {200}
    stack.file.write_text(FILE.replace(", leaked-key", ""))
    removed_at = time.monotonic()
    stack.replicas[0].wait_until(lambda: statuses("leaked-key") == {401}, timeout=3)
    print(f"the key stopped working after {time.monotonic() - removed_at:.2f} s")
    assert statuses("free-key") == {200}


def test_the_chart_takes_the_teams_and_the_metrics_token_from_secrets():
    values = {"teams": {"secret": "teams"}, "metricsToken": {"secret": "scrape"}}
    values |= {"pool": {"name": "pool"}, "serviceMonitor": {"enabled": True}}
    objects = {each["kind"]: each for each in yaml.safe_load_all(render(values)) if each}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = dict(arg.partition("=")[::2] for arg in container["args"])
    folder, _, file = flags["--teams-file"].rpartition("/")
    (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == folder)
    assert {"name": mount["name"], "secret": {"secretName": "teams"}} in pod["volumes"]
    assert file == "teams.yaml" and "subPath" not in mount  # A subPath is never updated.
    token = {"name": "scrape", "key": "token"}
    variable = {"name": "WARMROUTE_METRICS_TOKEN", "valueFrom": {"secretKeyRef": token}}
    assert variable in container["env"]
    (scrape,) = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert scrape["authorization"] == {"credentials": token}
