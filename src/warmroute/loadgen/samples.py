"""Turns a data set's chats into requests, or into the scripts of real conversations."""

from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import NamedTuple

from warmroute.core.api.request import BYTES_PER_TOKEN
from warmroute.loadgen.conversations import Script, Seat, Turn
from warmroute.loadgen.datasets import DataSets
from warmroute.loadgen.draws import draw
from warmroute.loadgen.request_spec import BenchError, RequestSpec, Slot, Source
from warmroute.loadgen.schema import Data
from warmroute.loadgen.tokens import Counter
from warmroute.workload.chats import DEFAULT_OUTPUT_TOKENS, Chat

# Counting tokens is slow, so a filter stops once it has this many, or as many as the run sends.
ENOUGH_SAMPLES = 10_000


class _Sample(NamedTuple):
    chat: Chat
    # Each question with its recorded answer, if the file was read with them.
    exchanges: list[tuple[str, str]]


def source(data: Data, seed: int, counter: Counter, files: DataSets) -> Source:
    samples = _chosen(data, seed, counter, files)

    def ask(slot: Slot) -> RequestSpec:
        messages, answer, verbatim, original = samples[slot.number % len(samples)].chat
        if data.draws_answer_lengths:
            answer = draw(data.output_distribution, seed, slot.number)
        tokens = sum(len(text) for _, text in messages) // BYTES_PER_TOKEN
        output = _answer_tokens(answer, counter)
        return RequestSpec(messages, output, tokens, verbatim=verbatim, original=original)

    return ask


def script(data: Data, seed: int, counter: Counter, files: DataSets) -> Script:
    """The questions are the file's, and each answer is as long as the recorded one."""
    samples = [sample for sample in _chosen(data, seed, counter, files) if sample.exchanges]
    if not samples:
        raise BenchError(f"{files.path(data)} holds no question in text, for a conversation")

    def turns(seat: Seat) -> Iterator[Turn]:
        # Users take different chats until all have been taken.
        for place in count(seat.first + seat.number, seat.of):
            chat, exchanges = samples[place % len(samples)]
            system = [said for said in chat.messages if said[0] in ("system", "developer")]
            for number, (question, recorded) in enumerate(exchanges, 1):
                is_limited = number == len(exchanges) and isinstance(chat.answer, int)
                answer = chat.answer if is_limited else recorded
                if data.draws_answer_lengths:
                    answer = draw(data.output_distribution, seed, place, number)
                turn = Turn(
                    ("user", question),
                    len(question) // BYTES_PER_TOKEN,
                    _answer_tokens(answer, counter),
                )
                if number == 1:
                    tokens = sum(len(text) for _, text in system) // BYTES_PER_TOKEN
                    turn = turn._replace(opening=system, opening_tokens=tokens)
                yield turn

    return Script(turns)


def _answer_tokens(answer: str | int | None, counter: Counter) -> int:
    return (counter.count(answer) if isinstance(answer, str) else answer) or DEFAULT_OUTPUT_TOKENS


def _chosen(data: Data, seed: int, counter: Counter, files: DataSets) -> list[_Sample]:
    """Shuffled. As in inference-perf, a distribution's bounds leave out the rows beyond them."""
    reading = files.reading(data)
    samples = list(map(_Sample, reading.chats, reading.exchanges or [[]] * len(reading.chats)))
    if data.type == "infinity_instruct":
        samples = [*map(_up_to_the_last_question, samples)]
    Random(seed).shuffle(samples)
    if not (bounded := data.bounds_rows_by):
        return samples

    def fits(sample: _Sample) -> bool:
        chat, inputs, outputs = sample.chat, data.input_distribution, data.output_distribution
        if "input_distribution" in bounded:
            tokens = counter.count("".join(text for _, text in chat.messages))
            if not inputs.min <= tokens <= inputs.max:
                return False
        return (
            "output_distribution" not in bounded
            or outputs.min <= _answer_tokens(chat.answer, counter) <= outputs.max
        )

    if kept := list(islice(filter(fits, samples), max(files.needed, ENOUGH_SAMPLES))):
        return kept
    bounds = " and ".join(bounded)
    raise BenchError(f"no row of {files.path(data)} is within the min and max of {bounds}")


def _up_to_the_last_question(sample: _Sample) -> _Sample:
    if len(sample.exchanges) < 2 or sample.chat.verbatim:
        return sample
    system = [said for said in sample.chat.messages if said[0] == "system"]
    said = [m for asked, told in sample.exchanges for m in (("user", asked), ("assistant", told))]
    return sample._replace(chat=Chat([*system, *said[:-1]], said[-1][1]))
