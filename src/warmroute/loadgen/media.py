"""Puts images, audio and video into prompts."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, TypeVar

from warmroute.loadgen import encoders
from warmroute.loadgen.draws import draw, draw_amount
from warmroute.loadgen.request_spec import BenchError, Content, Part, missing_extra
from warmroute.loadgen.schema_media import Choice, Items, Multimodal, Placed, Resolution

C = TypeVar("C", bound=Choice)
# Parts, and how far through the text they go, from 0 to 1.
Insertion = tuple[float, list[Part]]


class Media:
    def __init__(self, spec: Multimodal, seed: int) -> None:
        """Does the slow encoding now, before any request is timed."""
        self._spec, self._seed = spec, seed
        try:
            if image := spec.image:
                for size in image.resolutions:
                    _image_maker(image.representation, size.resolution)
            if video := spec.video:
                for profile in (choice.profile for choice in video.profiles):
                    if video.representation == "mp4":
                        _mp4_maker(profile.resolution, profile.frames)
                    else:
                        _image_maker(video.representation, profile.resolution)
            for sound in spec.audio.durations if spec.audio else ():
                encoders.wav(sound.duration)
        except ImportError:
            raise missing_extra("JPEG and MP4 files need") from None

    def into(self, text: str, name: object) -> Content:
        """The same name gives the same files."""
        return woven(text, list(self._insertions(Random(repr((self._seed, name))))))

    def _insertions(self, rng: Random) -> Iterator[Insertion]:
        if image := self._spec.image:
            for point in _points(image, rng):
                make = _image_maker(image.representation, _pick(image.resolutions, rng).resolution)
                yield point, [image_part(make(rng))]
        if video := self._spec.video:
            for point in _points(video, rng):
                profile = _pick(video.profiles, rng).profile
                if video.representation == "mp4":
                    file = _mp4_maker(profile.resolution, profile.frames)(rng)
                    yield point, [_url_part("video_url", "video/mp4", file)]
                else:
                    make = _image_maker(video.representation, profile.resolution)
                    yield point, [image_part(make(rng)) for _ in range(profile.frames)]
        if audio := self._spec.audio:
            for point in _points(audio, rng):
                file = encoders.wav(_pick(audio.durations, rng).duration)(rng)
                sound = {"data": b64encode(file).decode(), "format": "wav"}
                yield point, [{"type": "input_audio", "input_audio": sound}]


def woven(text: str, insertions: Sequence[Insertion]) -> Content:
    parts: list[Part] = []
    start = 0
    for point, inserted in sorted(insertions, key=lambda each: each[0]):
        # Between two words, so that the text keeps its number of tokens.
        end = text.find(" ", round(point * len(text))) if point else 0
        end = len(text) if end < 0 else end
        parts += [*text_parts(text[start:end]), *inserted]
        start = end
    return [*parts, *text_parts(text[start:])] if parts else text


def text_parts(content: Content) -> list[Part]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def image_type(file: bytes) -> str:
    """Empty if it is none of those that engines take."""
    if file[8:12] == b"WEBP":
        return "image/webp"
    return {b"\x89P": "image/png", b"\xff\xd8": "image/jpeg"}.get(file[:2], "")


def image_part(file: bytes) -> Part:
    return _url_part("image_url", image_type(file), file)


def point_of(spec: Placed, rng: Random) -> float:
    given = spec.insertion_point
    return min(draw_amount(given, rng.random()), 1.0) if given else rng.random()


def _points(spec: Items, rng: Random) -> list[float]:
    return [point_of(spec, rng) for _ in range(draw(spec.count, rng.random()))]


def _pick(choices: Sequence[C], rng: Random) -> C:
    return rng.choices(choices, [choice.weight for choice in choices])[0]


def _url_part(kind: str, media_type: str, file: bytes) -> dict[str, Any]:
    return {"type": kind, kind: {"url": f"data:{media_type};base64,{b64encode(file).decode()}"}}


def _image_maker(representation: str, size: Resolution) -> encoders.Maker:
    return (encoders.png if "png" in representation else encoders.jpeg)(size.width, size.height)


def _mp4_maker(size: Resolution, frames: int) -> encoders.Maker:
    if size.width % 2 or size.height % 2:
        raise BenchError(f"an MP4 needs an even width and height, not {size.width}x{size.height}")
    return encoders.mp4(size.width, size.height, frames)
