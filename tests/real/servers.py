"""Starts real vLLM and llama.cpp from .real/, on loopback."""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import processes

REAL = Path(__file__).parents[2] / ".real"
MODEL = "smollm2"
ADAPTERS = ("lora-a", "lora-b", "lora-c")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Without it, vLLM finds its own address by opening a socket to a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
}
WITH_ADAPTERS = [
    *[
        "--enable-lora",
        "--max-loras",
        "2",
        "--max-cpu-loras",
        "3",
        "--max-lora-rank",
        "8",
        "--lora-modules",
    ],
    *(f"{name}={REAL / 'adapters' / name}" for name in ADAPTERS),
]


@contextmanager
def start_vllm(flags=(), env=None, port=None):
    """Does not wait, so that several can start at once."""
    port = port or processes.free_port()
    command = f"""
        --served-model-name {MODEL} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager
        --max-model-len 2048 --max-num-seqs 4 --kv-cache-memory-bytes 268435456 --block-size 32
        --enable-prefix-caching --enable-prompt-tokens-details
    """.split()
    program = [REAL / "vllm/bin/vllm", "serve", REAL / "model"]
    with processes.running([*program, *command, *flags], ENVIRONMENT | (env or {})) as server:
        server.url = f"http://127.0.0.1:{port}"
        yield server


def start_nixl(role, flags=(), env=None):
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    env = (env or {}) | {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(processes.free_port()),
    }
    return start_vllm(["--kv-transfer-config", json.dumps(transfer), *flags], env)


@contextmanager
def start_other(name):
    """vLLM with a model that does not chat, named after its folder."""
    port = processes.free_port()
    command = f"""
        --served-model-name {name} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager
        --max-num-seqs 2 --max-num-batched-tokens 2048 --kv-cache-memory-bytes 268435456
    """.split()
    program = [REAL / "vllm/bin/vllm", "serve", REAL / name]
    with processes.running([*program, *command], ENVIRONMENT) as server:
        server.url = f"http://127.0.0.1:{port}"
        yield server


def ready(server, timeout=400):
    return server.wait_for(server.url + "/health", timeout)


@contextmanager
def vllm(count, flags=()):
    with ExitStack() as stack:
        servers = [stack.enter_context(start_vllm(flags)) for _ in range(count)]
        yield [ready(server) for server in servers]


@contextmanager
def llama_cpp(alias):
    port = processes.free_port()
    command = [REAL / "llama/bin/llama-server", "-m", REAL / "model.gguf", "--alias", alias]
    flags = f"--host 127.0.0.1 --port {port} --metrics -c 4096 -np 2 -t 1 --offline"
    with processes.running([*command, *flags.split()]) as server:
        server.url = f"http://127.0.0.1:{port}"
        yield ready(server)
