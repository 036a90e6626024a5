import io
import wave
import zlib
from random import Random

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from warmroute.loadgen import encoders, media


@pytest.mark.parametrize("maker", [encoders.png, encoders.jpeg])
@pytest.mark.parametrize("size", [(2, 2), (333, 77)])
def test_images_decode_and_differ_in_their_pixels(maker, size):
    images = [Image.open(io.BytesIO(maker(*size)(Random(seed)))) for seed in (1, 2, 1)]
    first, other, again = (image.tobytes() for image in images)
    assert images[0].size == size and first == again != other


def test_a_png_s_checksums_are_right():
    file = encoders.png(640, 360)(Random(1))
    Image.open(io.BytesIO(file)).verify()
    assert len(zlib.decompress(file[file.index(b"IDAT") + 4 : -16])) == 360 * (1 + 3 * 640)


def test_videos_decode_and_differ():
    def frames(seed):
        with av.open(io.BytesIO(encoders.mp4(64, 48, 5)(Random(seed)))) as reader:
            return [frame.to_image() for frame in reader.decode(video=0)]

    assert [frame.size for frame in frames(1)] == [(64, 48)] * 5 and frames(1) != frames(2)


def test_sounds_last_as_long_as_asked_and_differ():
    first, other = (encoders.wav(1.5)(Random(seed)) for seed in (1, 2))
    with wave.open(io.BytesIO(first)) as reader:
        assert reader.getnframes() / reader.getframerate() == 1.5 and first != other


@given(st.text("ab ", min_size=1), st.lists(st.floats(0, 1), min_size=1, max_size=4))
def test_weaving_loses_no_text_and_no_file(text, points):
    parts = media.woven(text, [(point, [{"point": point}]) for point in points])
    assert "".join(part.get("text", "") for part in parts) == text
    assert [part["point"] for part in parts if "point" in part] == sorted(points)
