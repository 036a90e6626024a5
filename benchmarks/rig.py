"""What the benchmarks share: instant servers, peers, a cheap client, and reading CPU time."""

import asyncio
import ctypes
import json
import os
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random
from statistics import median, quantiles

import psutil
from httptools import HttpResponseParser

from tests import processes

PEERS = Path(__file__).parents[1] / ".peers"
NGINX = """
user {user} {group}; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 16384; }}
http {{
  access_log off; client_max_body_size 1m; client_body_buffer_size 1m; keepalive_requests 10000000;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  upstream pool {{ {servers} keepalive 256; keepalive_requests 10000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      {retries}
      proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""  # noqa: E501
KEY = "sk-benchmark"
# A limit that is counted against, and never reached.
TEAMS = {"version": 1, "teams": [{"name": "all", "keys": [KEY], "tokensPerMinute": 10**12}]}
TARGETS = ("--ttft-target-ms", 2000, "--tpot-target-ms", 50)
LIBC = ctypes.CDLL(None)

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def instant_servers(count, events_per_second=100, events_per_stream=300, core=None):
    ports = [processes.free_port() for _ in range(count)]
    command = [sys.executable, "-m", "benchmarks.instant", events_per_second, events_per_stream]
    with processes.running([*command, *ports]) as program:
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        program.wait_for(urls[-1] + "/health")
        if core is not None:
            pin(program.pid, core)
        yield urls


@contextmanager
def deployed(urls, *flags, **options):
    """warmroute with latency targets and a team. Health and continuation are on by default."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as teams:
        print(json.dumps(TEAMS), file=teams, flush=True)
        flags = (*TARGETS, "--teams-file", teams.name, *flags)
        with processes.router(urls, *flags, **options) as router:
            yield router


@contextmanager
def peer(name, urls, threads=None, policy="cache_aware", flags=(), plain=False, is_older=False):
    """vllm-router or smg with no logging, or nginx. A `plain` nginx only takes turns."""
    port = processes.free_port()
    env = {"HF_HUB_OFFLINE": "1"} | ({"TOKIO_WORKER_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory() as folder:
        if name == "nginx":
            end, retries = (" max_fails=0;", "proxy_next_upstream off;") if plain else (";", "")
            servers = " ".join(f"server {url.removeprefix('http://')}{end}" for url in urls)
            owner = {"user": Path(folder).owner(), "group": Path(folder).group()}
            text = NGINX.format(servers=servers, port=port, retries=retries, **owner)
            Path(folder, "nginx.conf").write_text(text)
            command = [PEERS / "nginx/bin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        else:
            extra = ["launch", "--disable-tokenizer-autoload"] if name == "smg" else []
            program = PEERS / ("older" if is_older else "python") / "bin" / name
            command = [program, *extra, "--worker-urls", *urls]
            command += ["--policy", policy, "--log-level", "error", *flags]
            command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
            command += ["--prometheus-port", processes.free_port()]
        with processes.running(command, env, cwd=folder) as program:
            program.url = f"http://127.0.0.1:{port}"
            hello = {"model": "base", "prompt": "hello", "max_tokens": 1}
            yield program.wait_until(
                lambda: processes.fetch(program.url + "/v1/completions", hello), timeout=90
            )


def pin(pid, core):
    """Keeps all threads of a process on one core."""
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {core})


def cpu_clock(program):
    """A function that gives the CPU seconds of all its threads and children, to the nanosecond."""
    root, clocks = psutil.Process(program.pid), []
    for process in (root, *root.children(recursive=True)):
        clock = ctypes.c_int()
        if LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
            clocks.append(clock.value)
    return lambda: sum(map(time.clock_gettime, clocks))


def cpu_seconds(program):
    return cpu_clock(program)()


async def idle_cores(programs, seconds=4):
    """The share of a core that each uses without traffic, to check and scrape its servers."""
    await asyncio.sleep(1)
    clocks = [cpu_clock(program) for program in programs]
    before = [clock() for clock in clocks]
    await asyncio.sleep(seconds)
    return [(clock() - start) / seconds for clock, start in zip(clocks, before, strict=True)]


class Meter:
    """A program's CPU time, less what it would have used in that time without traffic."""

    def __init__(self, program, idle_cores=0.0):
        self.clock, self.idle_cores = cpu_clock(program), idle_cores

    def seconds(self):
        return self.clock() - self.idle_cores * time.monotonic()


def paired_ratio(ours, theirs):
    """Of figures taken in the same turns: the median ratio, and the middle half of the ratios."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}"
    low, _, high = quantiles(ratios, method="inclusive")
    return f"{median(ratios):.2f} ({low:.2f} to {high:.2f})"


def megabytes(program):
    return psutil.Process(program.pid).memory_info().rss / 1e6


class Prompts:
    """One of 16 shared prefixes, then a unique quarter."""

    def __init__(self, size, shared_part=0.75):
        rng = Random(size)
        self.shared = int(size * shared_part)
        self.prefixes = [rng.randbytes(size).hex(" ", 3)[: self.shared] for _ in range(16)]
        self.filler = rng.randbytes(size).hex(" ", 3)[: size - self.shared - 12]
        self.count = 0

    def text(self):
        self.count += 1
        unique = f"{self.count * 2654435761 % 2**48:012x}"[::-1]
        return self.prefixes[self.count % 16] + unique + self.filler

    def request(self, stream=False, tokens=300):
        body = f'{{"model":"base","max_tokens":{tokens},"stream":{json.dumps(stream)},"prompt":"'
        return post("/v1/completions", f'{body}{self.text()}"}}'.encode())


def post(path, body, *more_headers):
    lines = [f"POST {path} HTTP/1.1", "host: 127.0.0.1", "content-type: application/json"]
    lines += [f"authorization: Bearer {KEY}", f"content-length: {len(body)}", *more_headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


class Client(asyncio.Protocol):
    """Sends what `requests` yields, each after the last has been answered."""

    def __init__(self, requests):
        self.requests, self.events = requests, 0
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport, self.parser = transport, HttpResponseParser(self)
        self.send_next()

    def data_received(self, data):
        self.parser.feed_data(data)

    def go_on(self, requests):
        """Once it is done: more requests on the same connection."""
        self.requests, self.done = requests, asyncio.get_running_loop().create_future()
        self.send_next()
        return self.done

    def send_next(self):
        if (request := next(self.requests, None)) is None:
            self.done.set_result(None)
        else:
            self.transport.write(request)

    def on_body(self, data):
        self.events += data.count(b'"finish_reason":null')

    def on_message_complete(self):
        if (status := self.parser.get_status_code()) != 200:
            self.done.set_exception(RuntimeError(f"the router answered {status}"))
        else:
            self.send_next()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(RuntimeError("the router closed a connection"))


async def connect(url, requests):
    loop, port = asyncio.get_running_loop(), int(url.rpartition(":")[2])
    return (await loop.create_connection(lambda: Client(requests), "127.0.0.1", port))[1]


async def send_on(clients, requests):
    """With clients that are connected and done. Gives the number of token events received."""
    before = sum(client.events for client in clients)
    await asyncio.wait_for(asyncio.gather(*(client.go_on(requests) for client in clients)), 400)
    return sum(client.events for client in clients) - before


async def send(url, prompts, count, clients=32, stream=False, apart=0.0):
    """Gives the number of token events received. Clients take turns if `url` is a list."""
    requests = (prompts.request(stream) for _ in range(count))
    everyone, urls = [], [url] if isinstance(url, str) else url
    for number in range(clients):
        everyone.append(await connect(urls[number % len(urls)], requests))
        await asyncio.sleep(apart)
    await asyncio.wait_for(asyncio.gather(*(client.done for client in everyone)), 400)
    for client in everyone:
        client.transport.close()
    return sum(client.events for client in everyone)
