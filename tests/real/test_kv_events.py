"""The precise index against real vLLM's events and its own count of cached tokens."""

import json
from contextlib import ExitStack
from random import Random

import pytest

from tests import processes
from tests.harness import config
from tests.real import servers
from tests.real.servers import ADAPTERS, MODEL, REAL

PRECISE = "precise-prefix-cache-producer"
# With VLLM_HOST_IP, this binds a free port on loopback, which the router then has to find.
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
# 67 blocks, so that a few chats fill the cache.
FLAGS = [*servers.WITH_ADAPTERS, "--kv-events-config", json.dumps(EVENTS)]
FLAGS += ["--kv-cache-memory-bytes", 100_000_000]


class Traffic:
    """Chats and completions that grow, repeat, and come back after they were evicted."""

    def __init__(self):
        self.rng, self.histories, self.hits = Random(1), {}, 0

    def ask(self, router):
        rng = self.rng
        seat = min(rng.randrange(12), rng.randrange(12))
        opening = (
            f"Story {seat % 6}. " + "The ship sailed on through the night, far from land. " * 30
        )
        lines = self.histories.setdefault(seat, [opening])
        if len(lines) > 8:
            del lines[1:]
        elif rng.random() < 0.7:
            lines += [f"Day {rng.randrange(99)} passed.", "What then? " * rng.randrange(1, 9)]
        body = {"model": (MODEL, *ADAPTERS[:2])[seat % 3], "max_tokens": 2, "temperature": 0}
        if seat % 4 == 3:
            body["cache_salt"] = "tenant"
        if seat % 2:
            roles = ["user", "assistant"] * len(lines)
            body["messages"] = [
                {"role": r, "content": c} for r, c in zip(roles, lines, strict=False)
            ]
        else:
            body["prompt"] = " ".join(lines)
        path = "/v1/chat/completions" if seat % 2 else "/v1/completions"
        usage = json.loads(processes.fetch(router.url + path, body))["usage"]
        self.hits += bool(usage["prompt_tokens_details"]["cached_tokens"])

    def check(self, router, count):
        """Every request must have been predicted, by the events and not by the estimate."""
        router.wait_until(lambda: router.metric("warmroute_prefix_precise"))
        names = ("prefix_requests_total", "prefix_exact_requests_total")
        before = [router.metric("warmroute_" + name, plugin_name=PRECISE) for name in names]
        for _ in range(count):
            self.ask(router)
        after = [router.metric("warmroute_" + name, plugin_name=PRECISE) for name in names]
        assert after[0] - before[0] == count
        return after[1] - before[1]


@pytest.fixture(scope="module")
def engine():
    with ExitStack() as stack:
        port = processes.free_port()
        yield lambda: servers.ready(stack.enter_context(servers.start_vllm(FLAGS, port=port)))


def test_predictions_equal_vllm_s_across_evictions_a_reset_and_a_restart(engine):
    server, traffic = engine(), Traffic()
    for _ in range(3):  # Before the router starts, so that it must ask for a replay.
        traffic.ask(server)
    with processes.router([server.url], "--config-text", config("risk-picker", PRECISE)) as router:
        exact = traffic.check(router, 60)
        processes.fetch(server.url + "/reset_prefix_cache", {})
        # vLLM announces a reset only with its next request's events.
        exact += traffic.check(router, 25)
        server.kill()
        router.wait_until(lambda: not router.metric("warmroute_prefix_precise"))
        server = engine()
        exact += traffic.check(router, 25)
        kinds = {
            k: router.metric("warmroute_kv_events_total", kind=k)
            for k in ("removed", "cleared", "malformed")
        }
        extended = router.metric("warmroute_tokenizations_total", outcome="extended")
    print(f"{exact:.0f} of 110 exact, {traffic.hits} hits, {extended:.0f} spliced, {kinds}")
    assert exact >= 0.99 * 110
    assert kinds["removed"] >= 15 and kinds["cleared"] and not kinds["malformed"]
    assert 30 < traffic.hits < 100 and extended

    local = ("token-producer", {"local": {"path": str(REAL / "model")}})
    with processes.router([server.url], "--config-text", config(local, PRECISE)) as router:
        hits = traffic.hits
        assert traffic.check(router, 15) == 15 and traffic.hits > hits


class Agents(Traffic):
    """Two teams, which hold the same conversations over Messages and Responses."""

    def __init__(self):
        self.asked = self.hits = 0

    def ask(self, router):
        turn, seat = divmod(self.asked, 4)
        self.asked += 1
        team, path = "ab"[seat % 2], ("/v1/messages", "/v1/responses")[seat // 2]
        turns = [{"role": "user", "content": "The ship sailed on through the night. " * 30}]
        for day in range(turn):
            turns += [{"role": "assistant", "content": f"Day {day} passed."}]
            turns += [{"role": "user", "content": "What then? " * 8}]
        if path == "/v1/messages":
            system = [f"x-anthropic-billing-header: cch={self.asked};", "Be brief."]
            blocks = [{"type": "text", "text": text} for text in system]
            body = {"system": blocks, "messages": turns, "max_tokens": 2}
        else:
            given = turns if turn else turns[0]["content"]
            body = {"instructions": "Be kind.", "input": given, "max_output_tokens": 2}
        key = {"authorization": f"Bearer {team}-key"}
        answer = processes.fetch(router.url + path, body | {"model": MODEL}, headers=key)
        usage = json.loads(answer)["usage"]
        details = usage.get("input_tokens_details", {})
        self.hits += bool(usage.get("cache_read_input_tokens") or details.get("cached_tokens"))


def test_messages_and_responses_are_predicted_for_each_team(tmp_path):
    teams = [{"name": name, "keys": [f"{name}-key"]} for name in "ab"]
    (tmp_path / "teams.yaml").write_text(json.dumps({"version": 1, "teams": teams}))
    options = ["--config-text", config("risk-picker", PRECISE)]
    options += ["--teams-file", tmp_path / "teams.yaml"]
    flags, agents = ["--kv-events-config", json.dumps(EVENTS), "--enable-scale-out"], Agents()
    with (
        servers.start_vllm(flags) as server,
        processes.router([servers.ready(server).url], *options) as router,
    ):
        assert agents.check(router, 24) == 24
        assert router.metric("warmroute_tokenizations_total", outcome="extended")
    # Only each conversation's first turn misses.
    assert agents.hits == 20
