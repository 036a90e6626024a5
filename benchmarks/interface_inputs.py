"""A file of each kind that users write, in any size."""

import json
from hashlib import sha256
from random import Random

import yaml

from warmroute.config.loader import preset_text
from warmroute.sim import spec_file
from warmroute.sim.spec import EngineSpec

SERVERS, ADAPTERS, TEAMS, REQUESTS = 8, 100, 20, 1000


def key(name):
    return "sk-" + sha256(str(name).encode()).hexdigest()


def config(scorers):
    found = yaml.safe_load(preset_text("llm-d"))
    found.pop("schedulingProfiles", None)
    found["plugins"] += [{"type": "queue-scorer", "name": f"queue-{n}"} for n in range(scorers)]
    return yaml.safe_dump(found)


def endpoints(ports):
    listed = [{"name": f"server-{p}", "address": "127.0.0.1", "port": p} for p in ports]
    return yaml.safe_dump({"version": 1, "endpoints": listed})


def adapters(count):
    listed = [{"name": f"lora-{n}", "path": f"/adapters/lora-{n}"} for n in range(count)]
    return yaml.safe_dump({"version": 1, "adapters": listed})


def teams(keys):
    listed = [
        {"name": f"team-{n}", "keys": [each], "tokensPerMinute": 10**12}
        for n, each in enumerate(keys)
    ]
    return yaml.safe_dump({"version": 1, "teams": listed})


def objectives(count):
    head = {"apiVersion": "llm-d.ai/v1alpha2", "kind": "InferenceObjective"}
    return yaml.safe_dump_all(
        head | {"metadata": {"name": f"goal-{n}"}, "spec": {"priority": n}} for n in range(count)
    )


def keys(count):
    return "".join(f"{key(n)}\n" for n in range(count))


def load_test(stages):
    return yaml.safe_dump({"load": {"stages": [{"rate": 1, "duration": 9} for _ in range(stages)]}})


def trace(requests):
    """In Mooncake's format: one of 50 shared openings, then blocks of its own."""
    rng, rows = Random(0), []
    for n in range(requests):
        opening = 8 * rng.randrange(50)
        hashes = [*range(opening, opening + 8), *range(1000 + 8 * n, 1008 + 8 * n)]
        sizes = {"input_length": 512 * len(hashes), "output_length": rng.randint(50, 500)}
        rows.append(json.dumps({"timestamp": 100 * n, **sizes, "hash_ids": hashes}))
    return "\n".join(rows)


def write_sessions(folder, count, turns=50):
    requests = [
        {"in": 64 * blocks, "out": 200, "think_time": 5, "hash_ids": [*range(blocks)]}
        for blocks in range(200, 200 + 16 * turns, 16)
    ]
    text = json.dumps({"hash_id_scope": "local", "block_size": 64, "requests": requests})
    folder.mkdir()
    for n in range(count):
        (folder / f"{n}.json").write_text(text)


ADAPTER_CONFIG = json.dumps({"peft_type": "LORA", "base_model_name_or_path": "base", "r": 16})


def write_adapters(folder, count):
    header = b'{"w": {"data_offsets": [0, 1]}}'
    for n in range(count):
        (each := folder / f"lora-{n}").mkdir(parents=True)
        (each / "adapter_config.json").write_text(ADAPTER_CONFIG)
        weights = len(header).to_bytes(8, "little") + header + b"x"
        (each / "adapter_model.safetensors").write_bytes(weights)


def _text(make):
    return lambda path, count: path.write_text(make(count))


# For each kind of `check`: what is counted in it, the usual count, and what writes it to a path.
# The kinds that count nothing have one size.
KINDS = {
    "config": ("more scorers", 3, _text(config)),
    "endpoints": ("servers", 50, _text(lambda count: endpoints(range(8000, 8000 + count)))),
    "adapters": ("adapters", ADAPTERS, _text(adapters)),
    "adapters-dir": ("adapters", ADAPTERS, write_adapters),
    "adapter-config": ("", 1, _text(lambda _: ADAPTER_CONFIG)),
    "teams": ("teams", TEAMS, _text(lambda count: teams(map(key, range(count))))),
    "objectives": ("objectives", 20, _text(objectives)),
    "keys": ("keys", 100, _text(keys)),
    "store-keys": ("", 2, _text(keys)),
    "engine": ("", 1, _text(lambda _: spec_file.dumps(EngineSpec(), "base", 0.1))),
    "bench": ("stages", 5, _text(load_test)),
    "trace": ("requests", 10_000, _text(trace)),
    "sessions": ("sessions", 20, write_sessions),
}
