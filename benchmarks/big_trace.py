"""What it costs to start a run from a trace of 1 GiB. It needs that much temporary disk space."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from random import Random

from benchmarks import rig
from tests import processes

SIZE_BYTES = 1 << 30
# Rows are made this many at a time, and only their times differ from one batch to the next.
BATCH_ROWS = 5000


def azure(rng):
    rows = (
        f"@{n * 60 / BATCH_ROWS:09.6f}+00:00,{rng.randint(50, 4000)},{rng.randint(1, 400)}\n"
        for n in range(BATCH_ROWS)
    )
    batch = "".join(rows)
    yield "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    for minute in range(1 << 20):
        yield batch.replace("@", time.strftime("%Y-%m-%d %H:%M:", time.gmtime(minute * 60)))


def bailian(rng, block_tokens=16):
    """No block recurs, which is the worst case for memory."""
    rows = []
    for n in range(BATCH_ROWS):
        blocks = rng.randint(4, 250)
        ids = ", ".join(f"@{n:04}{block:03}" for block in range(blocks))
        rows.append(
            f'{{"chat_id": @{n:04}, "parent_chat_id": -1, "timestamp": @{n / 50:06.2f},'
            f' "input_length": {block_tokens * blocks}, "output_length": 50,'
            f' "hash_ids": [{ids}]}}\n'
        )
    batch = "".join(rows)
    for number in range(1, 1 << 20):
        yield batch.replace("@", str(number))


def recording(rng):
    yield '{"format":"warmroute-trace","version":2,"block_tokens":128}\n'
    for batch in bailian(rng, 128):
        yield batch + '{"kind":"setup","servers":4}\n'


def sharegpt(rng):
    def chat():
        turns = [{"from": who, "value": "word " * rng.randint(10, 400)} for who in ("human", "gpt")]
        return json.dumps({"conversations": turns * 3})

    batch = ",".join(chat() for _ in range(BATCH_ROWS))
    yield "[" + batch
    while True:
        yield "," + batch


def write(path, parts, end):
    with path.open("w") as file:
        while file.tell() < SIZE_BYTES:
            file.write(next(parts))
        file.write(end)


def cost(*words):
    """Seconds on the clock and of CPU, and the MB of the largest process, for the whole command."""
    began, command = time.monotonic(), [*processes.WARMROUTE, *map(str, words)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert status == 0, log.read()
    seconds, cpu_seconds = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


if __name__ == "__main__":
    with rig.instant_servers(1, 100, 1) as (url,), tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        short = ("--workload", trace, "--rate", 100, "--requests", 50)
        for form in (azure, bailian, recording, sharegpt):
            write(trace, form(Random(0)), "]" if form is sharegpt else "")
            out = Path(folder, form.__name__)
            bench = cost("bench", url, *short, "--no-ignore-eos", "--out", out)
            compare = cost("compare", "round-robin", *short, "--seeds", 1, "--jobs", 1)
            print(f"{form.__name__}: bench {bench}; compare {compare}", flush=True)
