"""What the benchmarks share: instant servers, peers, a cheap client, and reading CPU time."""

import asyncio
import json
import resource
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from random import Random

import psutil
from httptools import HttpResponseParser

from tests import processes

PEERS = Path(__file__).parents[1] / ".peers"
NGINX = """
user {user} {group}; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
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

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def instant_servers(count, events_per_second=100, events_per_stream=300):
    ports = [processes.free_port() for _ in range(count)]
    command = [sys.executable, "-m", "benchmarks.instant", events_per_second, events_per_stream]
    with processes.running([*command, *ports]) as program:
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        program.wait_for(urls[-1] + "/health")
        yield urls


@contextmanager
def peer(name, urls, threads=None, policy="cache_aware", flags=(), plain=False):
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
            command = [PEERS / "python/bin" / name, *extra, "--worker-urls", *urls]
            command += ["--policy", policy, "--log-level", "error", *flags]
            command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
            command += ["--prometheus-port", processes.free_port()]
        with processes.running(command, env, cwd=folder) as program:
            program.url = f"http://127.0.0.1:{port}"
            hello = {"model": "base", "prompt": "hello", "max_tokens": 1}
            yield program.wait_until(
                lambda: processes.fetch(program.url + "/v1/completions", hello), timeout=90
            )


def cpu_seconds(program):
    """User and system time of all its threads and children."""
    root = psutil.Process(program.pid)
    return sum(sum(p.cpu_times()[:2]) for p in (root, *root.children(recursive=True)))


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

    def request(self, stream=False):
        body = f'{{"model":"base","max_tokens":300,"stream":{json.dumps(stream)},"prompt":"'
        body += self.text() + '"}'
        head = "POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json"
        return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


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
