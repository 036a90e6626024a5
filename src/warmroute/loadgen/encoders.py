"""Makes image, audio and video files that no server has seen before.

A repeated file would hit the server's encoder cache. Encoding each afresh would hold up the
worker that times other replies. So each maker encodes once, and then changes only a small part.
"""

import io
import re
import struct
import wave
import zlib
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from random import Random

import numpy as np
from numpy.typing import NDArray

Maker = Callable[[Random], bytes]

# What speech models take.
SAMPLES_PER_SECOND = 16_000
# As in inference-perf's videos.
FRAMES_PER_SECOND = 30
# A video of N frames is one of this number to the power of N.
DISTINCT_FRAMES = 16


@cache
def png(width: int, height: int) -> Maker:
    """The first row is noise."""
    # Each row opens with its filter, of which 0 is none.
    rows = np.pad(_picture(width, height - 1).reshape(height - 1, -1), ((0, 0), (1, 0))).tobytes()
    deflated, rows_sum = zlib.compress(rows, wbits=-15), zlib.adler32(rows)
    size = len(rows)
    header = _png_chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))

    def make(rng: Random) -> bytes:
        first = b"\0" + rng.randbytes(3 * width)
        stored = struct.pack("<BHH", 0, len(first), len(first) ^ 0xFFFF) + first
        checksum = _joined_adler32(zlib.adler32(first), rows_sum, size).to_bytes(4)
        pixels = _png_chunk(b"IDAT", b"\x78\x9c" + stored + deflated + checksum)
        return b"\x89PNG\r\n\x1a\n" + header + pixels + _png_chunk(b"IEND", b"")

    return make


@cache
def jpeg(width: int, height: int) -> Maker:
    """The first block is noise. Restart markers let each block be decoded by itself."""
    from PIL import Image

    def encode(pixels: NDArray[np.uint8]) -> tuple[bytes, bytes, bytes]:
        """The headers, the first block, and the rest."""
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", restart_marker_blocks=1)
        data = file.getvalue()
        scan = data.index(b"\xff\xda") + 2
        start = scan + int.from_bytes(data[scan : scan + 2])
        end = re.compile(rb"\xff[\xd0\xd9]").search(data, start)
        assert end
        return data[:start], data[start : end.start()], data[end.start() :]

    headers, _, rest = encode(_picture(width, height))

    def make(rng: Random) -> bytes:
        noise = np.frombuffer(rng.randbytes(16 * 16 * 3), np.uint8).reshape(16, 16, 3)
        return headers + encode(noise)[1] + rest

    return make


@cache
def wav(seconds: float) -> Maker:
    """A tone, after a few samples of noise."""
    times = np.arange(round(seconds * SAMPLES_PER_SECOND)) / SAMPLES_PER_SECOND
    tone = (8000 * np.sin(2 * np.pi * 440 * times)).astype("<i2").tobytes()

    def make(rng: Random) -> bytes:
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, SAMPLES_PER_SECOND, 0, "NONE", ""))
            writer.writeframes(rng.randbytes(64) + tone[64:])
        return file.getvalue()

    return make


@cache
def mp4(width: int, height: int, frames: int) -> Maker:
    """H.264 key frames, in a random order."""
    import av

    with av.open(stock := io.BytesIO(), "w", "mp4") as writer:
        # One thread, as the process is about to fork.
        options = {"preset": "ultrafast", "g": "1", "threads": "1"}
        stream = writer.add_stream("libx264", FRAMES_PER_SECOND, options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = width, height
        picture = _picture(width, height)
        for number in range(DISTINCT_FRAMES):
            tinted = picture + np.uint8(number * 256 // DISTINCT_FRAMES)
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(tinted, "rgb24")))
        writer.mux(stream.encode(None))
    reader = av.open(io.BytesIO(stock.getvalue()), "r")
    pictures = [bytes(packet) for packet in reader.demux() if packet.size]

    def make(rng: Random) -> bytes:
        with av.open(file := io.BytesIO(), "w", "mp4") as writer:
            copy = writer.add_stream_from_template(reader.streams.video[0])
            for number, chosen in enumerate(rng.choices(pictures, k=frames)):
                packet = av.Packet(chosen)
                packet.stream, packet.time_base = copy, Fraction(1, FRAMES_PER_SECOND)
                packet.pts = packet.dts = number
                packet.duration, packet.is_keyframe = 1, True
                writer.mux(packet)
        return file.getvalue()

    return make


def _picture(width: int, height: int) -> NDArray[np.uint8]:
    """Red grows to the right, and green downward in bands, so that it compresses well."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[:, :, 0] = np.arange(width) * 256 // width
    pixels[:, :, 1] = (np.arange(height) * 8 // height * 32)[:, None]
    return pixels


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)


def _joined_adler32(first: int, second: int, second_bytes: int) -> int:
    """The checksum of two pieces in a row, from that of each (RFC 1950 defines the two sums)."""
    carried = (first & 0xFFFF) - 1
    low = (carried + (second & 0xFFFF)) % 65521
    high = ((first >> 16) + (second >> 16) + second_bytes * carried) % 65521
    return high << 16 | low
