"""What each request says. It depends only on the seed and the request's number, so a run repeats
exactly with any number of workers, and no two workers make the same "random" prompt."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random

from warmroute.config.document import ConfigError, Problem, read_text
from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.loadgen import conversations, datasets, samples
from warmroute.loadgen.conversations import Script, Seat, Turn
from warmroute.loadgen.draws import draw
from warmroute.loadgen.media import Media, text_parts
from warmroute.loadgen.request_spec import Message, RequestSpec, Slot, Source
from warmroute.loadgen.schema import Data, SharedPrefix
from warmroute.loadgen.schema_base import Distribution
from warmroute.loadgen.tokens import Counter
from warmroute.workload.chats import DEFAULT_OUTPUT_TOKENS
from warmroute.workload.item import Item
from warmroute.workload.words import Writer


def source(
    data: Data, seed: int, counter: Counter, owner: str = "", files: datasets.DataSets | None = None
) -> Source:
    """`owner` is the adapter whose own data this is; its text is then like nobody else's."""
    seed = _own_seed(data, seed, owner)
    text = _text_source(data, seed, counter, files or datasets.DataSets())
    if not (add_media := _media_adder(data, seed)):
        return text

    def ask(slot: Slot) -> RequestSpec:
        made = text(slot)
        return made._replace(messages=add_media(made.messages, made.session or slot.number))

    return ask


def script(data: Data, seed: int, counter: Counter, owner: str, files: datasets.DataSets) -> Script:
    """For data that `has_conversations`."""
    seed = _own_seed(data, seed, owner)
    writer = Writer(seed, counter.words())
    if data.type == "conversation_replay":
        text = conversations.replay(data.conversation_replay, seed, writer)
    elif data.is_data_set:
        text = samples.script(data, seed, counter, files)
    else:
        text = conversations.shared_prefix(data.shared_prefix, seed, writer)
    if not (add_media := _media_adder(data, seed)):
        return text

    def turns(seat: Seat) -> Iterator[Turn]:
        for number, turn in enumerate(text.turns(seat)):
            *opening, question = add_media([*(turn.opening or ()), turn.question], (seat, number))
            yield turn._replace(question=question, opening=turn.opening and opening)

    return text._replace(turns=turns)


def _own_seed(data: Data, seed: int, owner: str) -> int:
    seeds = {
        "shared_prefix": data.shared_prefix.seed,
        "conversation_replay": data.conversation_replay.seed,
    }
    given = seeds.get(data.type)
    return Random(repr((seed if given is None else given, owner))).getrandbits(62)


def _media_adder(
    data: Data, seed: int
) -> Callable[[Sequence[Message], object], list[Message]] | None:
    """Each question gets its own. A shared prefix has the same wherever it is used."""
    prefix_spec = data.shared_prefix.multimodal if data.type == "shared_prefix" else None
    own, shared = (spec and Media(spec, seed) for spec in (data.multimodal, prefix_spec))

    def add(messages: Sequence[Message], name: object) -> list[Message]:
        made = [
            (role, own.into(said, (name, place)))
            if own and role == "user" and isinstance(said, str)
            else (role, said)
            for place, (role, said) in enumerate(messages)
        ]
        role, prefix = made[0]
        if shared and role == "system" and isinstance(prefix, str):
            # Chat templates take media from the user alone.
            made[:2] = [("user", text_parts(shared.into(prefix, prefix)) + text_parts(made[1][1]))]
        return made

    return add if own or shared else None


def _text_source(data: Data, seed: int, counter: Counter, files: datasets.DataSets) -> Source:
    writer = Writer(seed, counter.words())
    if data.type == "shared_prefix":
        return _shared_prefix(data.shared_prefix, seed, writer)
    if data.is_data_set:
        return samples.source(data, seed, counter, files)
    if data.type == "mock":
        return lambda slot: RequestSpec(
            [("user", f"mock prompt {slot.number}")], DEFAULT_OUTPUT_TOKENS, 4
        )
    has_corpus = data.type == "synthetic" and data.corpus_file_path
    write = _corpus(data.corpus_file_path, seed, counter) if has_corpus else writer.text

    def ask(slot: Slot) -> RequestSpec:
        tokens = max(1, draw(data.input_distribution, seed, slot.number))
        output = max(1, draw(data.output_distribution, seed, slot.number, "out"))
        return RequestSpec([("user", write(slot.number, tokens))], output, tokens)

    return ask


def from_items(items: Sequence[Item], first: int, seed: int, counter: Counter) -> Source:
    """For a stage of a trace or a simulator workload, whose first request has number `first`."""
    writer = Writer(seed, counter.words())

    def ask(slot: Slot) -> RequestSpec:
        item = items[slot.number - first]
        text = "".join([writer.text(name, tokens) for name, tokens in item.segments])
        session = "" if item.conversation is None else str(item.conversation)
        return RequestSpec(
            [("user", text)], item.output_tokens, len(text) // BYTES_PER_TOKEN, session
        )

    return ask


def _shared_prefix(spec: SharedPrefix, seed: int, writer: Writer) -> Source:
    groups, users, questions, outputs = spec.groups, spec.users, spec.questions, spec.outputs
    # A stride that shares no factor with the count visits every user, in a scattered order.
    stride = next(
        n for n in range(int(users * 0.618) + 1, 2 * users + 2) if math.gcd(n, users) == 1
    )

    def said(role: str, lengths: Distribution, *name: object) -> tuple[str, str]:
        return role, writer.text(name, max(draw(lengths, seed, name), role != "system"))

    def ask(slot: Slot) -> RequestSpec:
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
            # Made up, so that a run repeats exactly. conversations.py waits for real ones.
            messages.append(said("assistant", outputs, chat, earlier, "answer"))
        output = len(messages.pop()[1]) // BYTES_PER_TOKEN
        tokens = sum(len(text) for _, text in messages) // BYTES_PER_TOKEN
        session = f"{Random(repr((seed, chat))).getrandbits(64):x}" if len(chat) > 1 else ""
        return RequestSpec(messages, output, tokens, session)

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
