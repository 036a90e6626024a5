"""Logged tokens against real engines' own counts, and streams against the engine's own."""

import io
import json
import re
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import Request, urlopen

import openai
import pytest

from tests import processes
from tests.real import servers
from warmroute.wire import sse, transcript

TEXT = "The first three colours of the rainbow are red, orange and"
CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}]}
COMPLETION = "/v1/completions", {"prompt": TEXT}
STREAM = {"stream": True}
WAYS = [
    {},
    STREAM,
    STREAM | {"max_tokens": 1},
    STREAM | {"stop": [" the", ","]},
    STREAM | {"stream_interval": 4},
    STREAM | {"stream_options": None},
    STREAM | {"stream_options": {"include_usage": False, "continuous_usage_stats": True}},
    STREAM | {"stream_options": {"include_usage": True}},
    STREAM | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
]
OPENAI = [(path, fields | way) for path, fields in (CHAT, COMPLETION) for way in WAYS]
OTHERS = [
    (path, fields | way)
    for path, fields in (
        ("/v1/messages", CHAT[1]),
        ("/v1/responses", {"input": TEXT, "max_output_tokens": 6}),
        ("/v1/completions", {"prompt": [TEXT, "Paris is"]}),
    )
    for way in ({}, STREAM)
]
TEAMS = {"search": OPENAI, "support": OTHERS}
# What differs between two runs of one request.
PASSING = re.compile(
    rb'"(id|created|cached_tokens|created_cache_tokens|\w+_(?:ms|n|second))":[^,}]+'
)


@pytest.fixture(scope="module")
def vllm():
    with servers.vllm(1) as (engine,):
        yield engine


@contextmanager
def counting(engine, folder, command="serve", more_flags=(), **each_team):
    teams = [{"name": name, "keys": [f"key-of-{name}"], **each_team} for name in TEAMS]
    (folder / "teams.yaml").write_text(json.dumps({"version": 1, "teams": teams}))
    flags = ["--access-log", folder / "log", "--teams-file", folder / "teams.yaml"]
    with processes.router([engine.url], *flags, *more_flags, command=command) as router:
        router.wait_until(lambda: all(each["models"] for each in router.endpoints()))
        router.lines = lambda: [*map(json.loads, (folder / "log").read_bytes().splitlines())]
        if command == "serve":
            yield router
        else:
            with processes.envoy(router.port) as envoy:
                router.url = envoy.url
                yield router


def ask(url, path, fields, team="search"):
    body = {"model": servers.MODEL, "max_tokens": 9, "temperature": 0} | fields
    lines = {"content-type": "application/json", "authorization": f"Bearer key-of-{team}"}
    with urlopen(Request(url + path, json.dumps(body).encode(), lines), timeout=200) as reply:
        return reply.read()


def counters(engine):
    page = processes.fetch(engine.url + "/metrics")
    return [
        processes.metric(page, f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation")
    ]


def logged(router, team, count):
    router.wait_until(lambda: sum(line["team"] == team for line in router.lines()) == count)
    lines = [line for line in router.lines() if line["team"] == team]
    assert not any(line["tokens_estimated"] for line in lines)
    return [sum(line[f"{kind}_tokens"] for line in lines) for kind in ("prompt", "output")]


@pytest.mark.parametrize("command", ["serve", "epp"])
def test_a_team_s_logged_tokens_equal_vllm_s_counters(vllm, tmp_path, command):
    with counting(vllm, tmp_path, command) as router, ThreadPoolExecutor(4) as pool:
        for team, requests in TEAMS.items():
            before = counters(vllm)
            list(pool.map(lambda each, team=team: ask(router.url, *each, team), requests))
            in_log = logged(router, team, len(requests))
            in_engine = [now - then for now, then in zip(counters(vllm), before, strict=True)]
            in_metrics = [
                router.metric("warmroute_tokens_total", team=team, kind=kind)
                for kind in ("prompt", "output")
            ]
            print(command, team, len(requests), "requests:", in_log, in_metrics, in_engine)
            assert in_log == in_metrics == in_engine


def assert_same_streams(engine, router, requests):
    for path, fields in requests:
        direct, routed = (ask(each.url, path, fields) for each in (engine, router))
        assert PASSING.sub(rb"\1", routed) == PASSING.sub(rb"\1", direct), (path, fields)
    assert all(logged(router, "search", len(requests)))


def test_a_client_cannot_tell_that_vllm_was_asked_for_usage(vllm, tmp_path):
    with counting(vllm, tmp_path) as router:
        assert_same_streams(vllm, router, [each for each in OPENAI if "stream" in each[1]])


def heard(stream):
    """A stream's number of events, and all else that its client learns from it."""
    events = [json.loads(data) for data in sse.payloads(stream) if data != b"[DONE]"]
    choices = [choice for event in events for choice in event["choices"]]
    text = "".join(map(transcript.text_of, choices))
    ends = [(c["finish_reason"], c.get("stop_reason")) for c in choices if c["finish_reason"]]
    usage = [event["usage"] for event in events if event.get("usage")]
    counts = [(each["prompt_tokens"], each["completion_tokens"]) for each in usage]
    return len(events), (text, ends, counts)


def test_a_relay_interval_gives_fewer_events_with_the_same_text_and_usage(vllm, tmp_path):
    long = STREAM | {"max_tokens": 41, "ignore_eos": True}
    ways = [long, long | {"stream_options": {"include_usage": True}}, long | {"stop": [".", "\n"]}]
    with counting(vllm, tmp_path, more_flags=["--relay-interval", "200ms"]) as router:
        # The first answer shows the server's speed, and the second that it obeys.
        requests = [(CHAT[0], CHAT[1] | long)] * 2
        requests += [(path, fields | way) for path, fields in (CHAT, COMPLETION) for way in ways]
        routed = [heard(ask(router.url, *each)) for each in requests]
        assert all(logged(router, "search", len(requests)))
        lengths = [line["output_tokens"] for line in router.lines()]
        for request, (events, answer), length in list(zip(requests, routed, lengths, strict=True))[
            2:
        ]:
            direct_events, direct_answer = heard(ask(vllm.url, *request))
            print(request, direct_events, "events directly,", events, "through the router")
            assert answer == direct_answer
            if "stop" not in request[1]:
                assert length == long["max_tokens"]
                assert events < 0.6 * direct_events


def test_a_client_cannot_tell_that_llama_cpp_was_asked_for_usage(tmp_path):
    with (
        servers.llama_cpp(servers.MODEL) as engine,
        counting(engine, tmp_path, shareCache=True) as router,
    ):
        requests = [(path, fields | STREAM) for path, fields in (CHAT, COMPLETION)]
        assert_same_streams(engine, router, requests)


def test_a_streamed_transcription_has_the_counts_of_one_that_asks(tmp_path):
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(range(256)) * 60)

    def transcribe(url, **more):
        client = openai.OpenAI(base_url=url + "/v1", api_key="key-of-search", max_retries=0)
        fields = {"model": "whisper", "file": ("a.wav", sound.getvalue()), "language": "en"}
        more["max_completion_tokens"] = 4
        stream = client.audio.transcriptions.create(**fields, stream=True, extra_body=more)
        return [event.to_dict(warnings=False) for event in stream]

    with (
        servers.start_other("whisper") as engine,
        counting(servers.ready(engine), tmp_path) as router,
    ):
        *events, last = transcribe(engine.url, stream_include_usage=True)
        assert [e["choices"] for e in transcribe(router.url)] == [e["choices"] for e in events]
        told = [last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]]
        assert logged(router, "search", 1) == told
