from typing import Any, Literal, NamedTuple

from pydantic import Field

from warmroute.core import Cycle, Media, Parameters, Producer, Request
from warmroute.core.parameters import ignored
from warmroute.core.request import Prompt

BYTES_PER_TOKEN = 4
# Bounds on the work that one body can cause; tokens beyond them are counted but not matched.
MAX_PROMPTS = 64
MAX_MEDIA_BYTES = 4 << 20


class Tokens(NamedTuple):
    # For each prompt, four bytes a token.
    prompts: list[bytes]
    total: int
    media: int


class Resolution(Parameters):
    width: int = Field(640, gt=0, description="Pixels, for an image whose size is unknown.")
    height: int = Field(360, gt=0, description="Pixels, for an image whose size is unknown.")


class Dynamic(Parameters):
    factor: int = Field(1024, gt=0, description="Pixels a token.")


class Static(Parameters):
    static_token: int = Field(225, gt=0, description="Tokens an image.")


class Image(Parameters):
    mode: Literal["dynamic", "static"] = Field("dynamic", description="By size, or all alike.")
    default_resolution: Resolution = Field(default_factory=Resolution)
    dynamic: Dynamic = Field(default_factory=Dynamic)
    static: Static = Field(default_factory=Static)


class Estimate(Parameters):
    image: Image = Field(default_factory=Image)
    video: Any = ignored("a video or sound counts as one image of the default size")


class TokenEstimate(Producer[Tokens], type="token-producer"):
    """Estimate tokens without a tokenizer: four bytes of UTF-8 each, and a run for each image."""

    class Params(Parameters):
        estimate: Estimate = Field(default_factory=Estimate)
        model_name: Any = ignored("tokens are estimated")
        vllm: Any = ignored("tokens are estimated")
        uds_tokenizer_config: Any = ignored("tokens are estimated")

    params: Params

    def produce(self, cycle: Cycle) -> Tokens:
        return self.tokens(cycle.request)

    def of(self, cycle: Cycle) -> Tokens:
        # Kept on the request alone: the cycle outlives the prompt, and these are as large.
        return self.tokens(cycle.request)

    def tokens(self, request: Request) -> Tokens:
        found: Tokens | None = request.derived.get(self)
        if found is None:
            found = request.derived[self] = self._estimate(request)
        return found

    def _estimate(self, request: Request) -> Tokens:
        prompts, total, media = [], 0, 0
        room = MAX_MEDIA_BYTES
        for prompt in request.prompts:
            try:
                data = b"".join(prompt)  # type: ignore[arg-type]
                size = len(data)
            except TypeError:
                data, size = self._with_media(prompt, room)
                room = max(0, room - size)
                media += sum(isinstance(part, Media) for part in prompt)
            prompts.append(data)
            total += -(-size // BYTES_PER_TOKEN)
        return Tokens(prompts[:MAX_PROMPTS], total, media)

    def _with_media(self, prompt: Prompt, room: int) -> tuple[bytes, int]:
        parts, size = [], 0
        for part in prompt:
            if isinstance(part, Media):
                length = self._media_tokens(part) * BYTES_PER_TOKEN
                if size + length <= room:
                    parts.append((part.digest * (length // len(part.digest) + 1))[:length])
                size += length
            else:
                if size <= room:
                    parts.append(part)
                size += len(part)
        return b"".join(parts), size

    def _media_tokens(self, media: Media) -> int:
        image = self.params.estimate.image
        if image.mode == "static":
            return image.static.static_token
        default = image.default_resolution
        pixels = media.width * media.height or default.width * default.height
        # Engines scale large images down; Qwen2-VL's limit is among the highest.
        return max(2, min(pixels // image.dynamic.factor, 16_384))
