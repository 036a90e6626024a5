"""What each request says. It depends only on the seed and the request's number, so a run repeats
exactly with any number of workers, and no two workers make the same "random" prompt."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from warmroute.config.document import ConfigError, Problem, read_text
from warmroute.loadgen import datasets
from warmroute.loadgen.schema import Data, Distribution, SharedPrefix
from warmroute.loadgen.tokens import Counter
from warmroute.workload.chats import DEFAULT_OUTPUT_TOKENS
from warmroute.workload.item import Item
from warmroute.workload.words import Writer


class Ask(NamedTuple):
    # Role and text.
    messages: Sequence[tuple[str, str]]
    output_tokens: int
    # Used only if the server reports no usage.
    prompt_tokens: int
    session: str = ""
    # Fields of a chat request that are sent as a data set has them, in place of `messages`.
    verbatim: Mapping[str, Any] | None = None


class Slot(NamedTuple):
    """A request's place in the run, and among its adapter's requests."""

    number: int
    adapter: str
    ordinal: int
    share: float


Source = Callable[[Slot], Ask]


def draw(lengths: Distribution, *key: object) -> int:
    mean, kind = lengths.mean, lengths.type
    value = mean
    if kind != "fixed":
        rng = Random(repr(key))
        spread = lengths.std_dev if lengths.variance is None else math.sqrt(lengths.variance)
        if kind == "uniform":
            value = rng.randint(lengths.min, lengths.max)
        elif kind == "poisson":
            value = _poisson(mean, rng)
        elif kind == "lognormal" and mean:
            variance = math.log1p((spread / mean) ** 2)
            value = rng.lognormvariate(math.log(mean) - variance / 2, math.sqrt(variance))
        else:
            lean = lengths.skew / math.hypot(1, lengths.skew) if kind == "skew_normal" else 0.0
            unit = lean * abs(rng.gauss(0, 1)) + math.sqrt(1 - lean**2) * rng.gauss(0, 1)
            value = mean + spread * unit
    return min(max(round(value), lengths.min), lengths.max)


def _poisson(mean: float, rng: Random) -> float:
    if mean > 100:
        return rng.gauss(mean, math.sqrt(mean))
    count, elapsed = 0, rng.expovariate(1)
    while elapsed < mean:
        count, elapsed = count + 1, elapsed + rng.expovariate(1)
    return count


def source(
    data: Data, seed: int, counter: Counter, owner: str = "", files: datasets.DataSets | None = None
) -> Source:
    """`owner` is the adapter whose own data this is; its text is then like nobody else's."""
    if data.type == "shared_prefix" and data.shared_prefix.seed is not None:
        seed = data.shared_prefix.seed
    seed = Random(repr((seed, owner))).getrandbits(62)
    writer = Writer(seed, counter.words())
    if data.type == "shared_prefix":
        return _shared_prefix(data.shared_prefix, seed, writer)
    if data.type in ("shareGPT", "jsonl"):
        return _from_file(data, seed, counter, files or datasets.DataSets())
    if data.type == "mock":
        return lambda slot: Ask([("user", f"mock prompt {slot.number}")], DEFAULT_OUTPUT_TOKENS, 4)
    has_corpus = data.type == "synthetic" and data.corpus_file_path
    write = _corpus(data.corpus_file_path, seed, counter) if has_corpus else writer.text

    def ask(slot: Slot) -> Ask:
        tokens = max(1, draw(data.input_distribution, seed, slot.number))
        output = max(1, draw(data.output_distribution, seed, slot.number, "out"))
        return Ask([("user", write(slot.number, tokens))], output, tokens)

    return ask


def from_items(items: Sequence[Item], first: int, seed: int, counter: Counter) -> Source:
    """For a stage of a trace or a simulator workload, whose first request has number `first`."""
    writer = Writer(seed, counter.words())

    def ask(slot: Slot) -> Ask:
        item = items[slot.number - first]
        text = "".join([writer.text(name, tokens) for name, tokens in item.segments])
        session = "" if item.conversation is None else str(item.conversation)
        return Ask([("user", text)], item.output_tokens, len(text) // 4, session)

    return ask


def _shared_prefix(spec: SharedPrefix, seed: int, writer: Writer) -> Source:
    groups = spec.num_unique_system_prompts or spec.num_groups
    users = groups * (spec.num_users_per_system_prompt or spec.num_prompts_per_group)
    questions = spec.question_distribution or spec.question_len
    outputs = spec.output_distribution or spec.output_len
    # A stride that shares no factor with the count visits every user, in a scattered order.
    stride = next(
        n for n in range(int(users * 0.618) + 1, 2 * users + 2) if math.gcd(n, users) == 1
    )

    def said(role: str, lengths: Distribution, *name: object) -> tuple[str, str]:
        return role, writer.text(name, max(draw(lengths, seed, name), role != "system"))

    def ask(slot: Slot) -> Ask:
        user, turn = (seed + slot.number * stride) % users, 0
        chat: tuple[object, ...] = (user,)
        if spec.enable_multi_turn_chat:
            # Each adapter has its share of the users, so counts are exact and chats keep theirs.
            visit, seat = divmod(slot.ordinal, max(1, round(users * slot.share)))
            round_number, turn = divmod(visit, spec.max_turns)
            user, chat = seat, (slot.adapter, seat, round_number)
        messages = [said("system", spec.system_prompt_len, "system", user % groups)]
        for earlier in range(turn + 1):
            messages.append(said("user", questions, chat, earlier))
            # Made-up answers: real ones would differ between runs, and have to be waited for.
            messages.append(said("assistant", outputs, chat, earlier, "answer"))
        output = len(messages.pop()[1]) // 4
        tokens = sum(len(text) for _, text in messages) // 4
        session = f"{Random(repr((seed, chat))).getrandbits(64):x}" if len(chat) > 1 else ""
        return Ask(messages, output, tokens, session)

    return ask


def _from_file(data: Data, seed: int, counter: Counter, files: datasets.DataSets) -> Source:
    samples = files.chats(data.path)
    Random(seed).shuffle(samples)
    own_lengths = "output_distribution" in data.model_fields_set

    def ask(slot: Slot) -> Ask:
        messages, answer, verbatim = samples[slot.number % len(samples)]
        if own_lengths:
            answer = draw(data.output_distribution, seed, slot.number)
        output = counter.count(answer) if isinstance(answer, str) else answer
        tokens = sum(len(text) for _, text in messages) // 4
        return Ask(messages, max(1, output or DEFAULT_OUTPUT_TOKENS), tokens, verbatim=verbatim)

    return ask


def _corpus(path: str, seed: int, counter: Counter) -> Callable[[object, int], str]:
    """Slices by the corpus's average token length, so their lengths are only close."""
    corpus = read_text(Path(path), datasets.MAX_BYTES)
    if not corpus.strip():
        raise ConfigError([Problem(path, 0, (), "is empty")])
    opening = corpus[:100_000]
    per_token = len(opening) / max(1, counter.count(opening))

    def write(name: object, tokens: int) -> str:
        size, start = round(tokens * per_token), Random(repr((seed, name))).randrange(len(corpus))
        text = corpus[start : start + size]
        return (
            text
            + corpus * ((size - len(text)) // len(corpus))
            + corpus[: (size - len(text)) % len(corpus)]
        )

    return write
