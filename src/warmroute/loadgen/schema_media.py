"""The parts of a bench config that describe images, audio and video."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from warmroute.loadgen.schema_base import Amount, Distribution, Section, fixed

# Width and height.
_PRESETS = {"4k": (3840, 2160), "1080p": (1920, 1080), "720p": (1280, 720), "360p": (640, 360)}
MAX_ITEMS = 1024


def _as_choices(key: str) -> BeforeValidator:
    """One value stands for a list with that value alone."""
    return BeforeValidator(lambda given: given if isinstance(given, list) else [{key: given}])


class Resolution(Section):
    width: int = Field(ge=2, le=8192)
    height: int = Field(ge=2, le=8192)

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        if given.lower() not in _PRESETS:
            raise ValueError(f"should be {', '.join(_PRESETS)}, or a width and a height")
        return dict(zip(("width", "height"), _PRESETS[given.lower()], strict=True))


class Choice(Section):
    weight: float = Field(1, gt=0, le=1e12)


class ResolutionChoice(Choice):
    resolution: Resolution = Field(default_factory=lambda: Resolution(width=512, height=512))


class Profile(Section):
    resolution: Resolution = Field(default_factory=lambda: Resolution(width=512, height=512))
    frames: int = Field(10, ge=1, le=MAX_ITEMS)


class ProfileChoice(Choice):
    profile: Profile = Field(default_factory=Profile)


class DurationChoice(Choice):
    duration: float = Field(1, ge=0.01, le=1800)


class Placed(Section):
    # From 0, before the text, to 1, after it. Anywhere, if it is left out.
    insertion_point: Amount | None = None

    @model_validator(mode="after")
    def _within_the_text(self) -> Self:
        if self.insertion_point and self.insertion_point.mean > 1:
            raise ValueError("insertion_point should be from 0 to 1")
        return self


class Items(Placed):
    count: Distribution = Field(default_factory=lambda: fixed(1))

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if (self.count.mean if self.count.type == "fixed" else self.count.max) > MAX_ITEMS:
            raise ValueError(f"count should be at most {MAX_ITEMS:,}")
        return self


class Images(Items):
    resolutions: Annotated[list[ResolutionChoice], _as_choices("resolution")] = Field(
        default_factory=lambda: [ResolutionChoice()], min_length=1
    )
    representation: Literal["png", "jpeg"] = "png"


class Videos(Items):
    profiles: Annotated[list[ProfileChoice], _as_choices("profile")] = Field(
        default_factory=lambda: [ProfileChoice()], min_length=1
    )
    representation: Literal["mp4", "png_frames", "jpeg_frames"] = "mp4"


class Sounds(Items):
    durations: Annotated[list[DurationChoice], _as_choices("duration")] = Field(
        default_factory=lambda: [DurationChoice()], min_length=1
    )


class Multimodal(Section):
    image: Images | None = None
    video: Videos | None = None
    audio: Sounds | None = None


class VisionArena(Placed):
    hf_dataset_name: str = "lmarena-ai/VisionArena-Chat"
    hf_split: str = "train"
    hf_data_files: str = ""
    num_rows: int = Field(1000, ge=1, le=1_000_000)
    max_images_per_request: int = Field(1, ge=1, le=MAX_ITEMS)
    insertion_point: Amount | None = Field(default_factory=lambda: Amount.model_validate(0))
