"""Agents whose sessions need twice the KV cache of one real vLLM server."""

import json
import subprocess

from tests import processes
from tests.real import servers
from tests.session_files import write_sessions
from warmroute.config.loader import preset_text

# Keys and values, in 30 layers of 3 heads of 64 floats.
KV_TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
CACHE_TOKENS, AGENTS, SECONDS = 3200, 8, 140
# With the chat template, a session grows from 640 tokens to about 1,100, of which 64 are shared.
SHAPE = {"shared": 64, "opening": 560, "result": 16, "answer": 4, "pause": 1}
TURN_COUNTS = range(12, 20)


def turns_under(preset, server, sessions, out):
    """From a cold router and a cold cache, with no session ids."""
    processes.fetch(server.url + "/reset_prefix_cache", {})
    with processes.router([server.url], "--config-text", preset_text(preset)) as router:
        flags = ["--sessions", AGENTS, "--workload", sessions, "--duration", SECONDS]
        command = [*processes.WARMROUTE, "bench", router.url, *flags, "--seed", 300, "--out", out]
        subprocess.run(list(map(str, command)), check=True, timeout=SECONDS + 400)
    report = json.loads((out / "report.json").read_text())
    assert report["summary"]["failures"]["count"] == 0
    return report["turns"][0]


def test_the_default_finishes_more_turns_than_cache_aware_with_twice_its_cached_share(tmp_path):
    sessions = write_sessions(tmp_path / "sessions", TURN_COUNTS, **SHAPE)
    flags = ["--kv-cache-memory-bytes", CACHE_TOKENS * KV_TOKEN_BYTES, "--max-num-seqs", AGENTS]
    # As on a GPU, a whole prompt takes several steps.
    with servers.vllm(1, [*flags, "--max-num-batched-tokens", 256]) as [server]:
        ours, theirs = (
            turns_under(preset, server, sessions, tmp_path / preset)
            for preset in ("default", "cache-aware")
        )
    assert ours["finished"] > theirs["finished"]
    assert ours["cached_share"] >= 2 * theirs["cached_share"]
