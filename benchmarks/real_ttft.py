"""TTFT on two real vLLM servers with shared prefixes: the default policy against round-robin."""

import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import mean, median, quantiles

import openai

from tests import processes
from tests.real import servers
from warmroute.config.loader import preset_text

GROUPS, REQUESTS, CLIENTS = 12, 60, 2
WORDS = ["river", "stone", "cloud", "bread", "horse", "light", "paper", "green"]


def workload():
    """The 12 prefixes of 640 tokens fit the two caches together, but not one of them."""
    rng = Random(0)
    prefixes = [" ".join(rng.choices(WORDS, k=640)) for _ in range(GROUPS)]
    return [f"{rng.choice(prefixes)} {' '.join(rng.choices(WORDS, k=20))}" for _ in range(REQUESTS)]


def measure(url):
    api = openai.OpenAI(base_url=url + "/v1", api_key="-", max_retries=0)

    def ask(prompt):
        began, ttft = time.monotonic(), None
        for chunk in api.chat.completions.create(
            model=servers.MODEL,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=4,
            stream=True,
            stream_options={"include_usage": True},
        ):
            ttft = ttft or time.monotonic() - began
            usage = chunk.usage
        return ttft, usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens

    with ThreadPoolExecutor(CLIENTS) as pool:
        ttfts, hits = zip(*pool.map(ask, workload()), strict=True)
    times = (mean(ttfts), median(ttfts), quantiles(ttfts, n=10)[8])
    return " | ".join([*(f"{t:.2f} s" for t in times), f"{mean(hits):.0%}"])


def main():
    print("| Policy | Mean TTFT | Median | P90 | Cached |\n|---|---|---|---|---|")
    with servers.vllm(2) as pair:
        for preset in ("round-robin", "default"):
            for server in pair:
                processes.fetch(server.url + "/reset_prefix_cache", {})
            config = ("--config-text", preset_text(preset))
            with processes.router([server.url for server in pair], *config) as router:
                print(f"| {preset} | {measure(router.url)} |", flush=True)


if __name__ == "__main__":
    main()
