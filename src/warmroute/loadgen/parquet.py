"""Shows a Parquet file, in which the hub keeps most data sets, to the reader as JSON Lines."""

import io
import json
from collections.abc import Iterator
from random import Random
from typing import Any

from warmroute.loadgen import media
from warmroute.loadgen.request_spec import missing_extra
from warmroute.loadgen.schema_media import VisionArena
from warmroute.workload.rows import MAX_ROW_CHARACTERS, Text, TraceError

# Few, as a row may hold megabytes of images.
ROWS_AT_A_TIME = 64


def text(path: str, images: VisionArena | None) -> Text:
    """With `images`, the rows are VisionArena's, and come out as OpenAI chats."""
    rows = _rows(path)
    if images:
        rows = (_with_images(row, images, Random(number)) for number, row in enumerate(rows))
    lines = (json.dumps(row, default=str).encode() + b"\n" for row in rows)
    return Text(io.BufferedReader(_Joined(lines)))


def _rows(path: str) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Parquet files need") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(ROWS_AT_A_TIME, use_threads=False):
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise TraceError(0, f"cannot be read as Parquet: {str(error)[:200]}") from None


def _with_images(row: dict[str, Any], spec: VisionArena, rng: Random) -> dict[str, Any]:
    """A row without a question or a usable image has no messages, so the reader skips it."""
    try:
        # Each turn is wrapped in a list.
        turns = [m for turn in row["conversation"] or () for m in _listed(turn)]
        question = next((m["content"] for m in turns if m["role"] == "user"), None) or ""
        files = [image["bytes"] or b"" for image in row["images"] or ()]
        files = [file for file in files if media.image_type(file)][: spec.max_images_per_request]
        # Base64 makes them a third longer.
        if not (question.strip() and 0 < sum(map(len, files)) < MAX_ROW_CHARACTERS // 2):
            return {"messages": []}
    except (KeyError, TypeError, AttributeError):
        raise TraceError(0, 'lacks VisionArena\'s columns "conversation" and "images"') from None
    placed = [(media.point_of(spec, rng), [media.image_part(file)]) for file in files]
    return {"messages": [{"role": "user", "content": media.woven(question, placed)}]}


def _listed(turn: Any) -> list[Any]:
    return turn if isinstance(turn, list) else [turn]


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = pieces, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._piece.readinto(buffer):
            return size
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)
