from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from warmroute.core import Cycle, Duration, Leg, Media, Parameters, Producer, Request
from warmroute.core.api.long_prompt import LongPrompt
from warmroute.core.api.parameters import ignored
from warmroute.core.api.request import BYTES_PER_TOKEN, MOST_TOKENS, Prompt

# Bounds on the work that one body can cause; tokens beyond them are counted but not matched.
MAX_PROMPTS = 64
MAX_MEDIA_BYTES = 4 << 20


class Tokens(NamedTuple):
    # For each prompt, four bytes a token.
    prompts: Sequence[bytes]
    # The engine's count if that is known, and otherwise `estimated`.
    total: int
    media: int
    estimated: int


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


class Engine(Parameters):
    url: str = Field(
        "http://localhost:8000",
        pattern=r"^https?://[!-~]+$",
        description="A server with vLLM's render or tokenize route.",
    )
    timeout: Duration = Field(5.0, gt=0, description="After this, the estimate is used.")
    mm_timeout: Any = ignored("prompts with media are estimated")


class Local(Parameters):
    path: str = Field(min_length=1, description="A model's folder, or its tokenizer.json.")


class TokenEstimate(Producer[Tokens], type="token-producer"):
    """Count a prompt's tokens. The estimate is four bytes of UTF-8 each, and a run for an image.

    Real tokens come from `vllm` or `local`. With neither, a precise index asks the model servers.
    """

    sees_peers = skims_peers = True

    class Params(Parameters):
        estimate: Estimate = Field(default_factory=Estimate)
        vllm: Engine | None = None
        model_name: str = Field("", description="The base model there. Alone, it selects vllm.")
        local: Local | None = None
        uds_tokenizer_config: Any = ignored("tokens come from vllm, local or the model servers")

        @model_validator(mode="after")
        def _one_source(self) -> "TokenEstimate.Params":
            if self.vllm and self.local:
                raise ValueError('give "vllm" or "local", not both')
            return self

        @property
        def has_source(self) -> bool:
            return bool(self.engine or self.local)

        @property
        def engine(self) -> Engine | None:
            alone = self.model_name and not (self.local or self.uds_tokenizer_config)
            return self.vllm or (Engine() if alone else None)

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

    def share(self, leg: Leg) -> int:
        return self.tokens(leg.cycle.request).estimated

    def adopt(self, leg: Leg, data: int) -> None:
        if type(data) is not int or not 0 <= data < MOST_TOKENS:
            raise ValueError
        leg.cycle.request.derived[self] = Tokens([], data, 0, data)

    def _estimate(self, request: Request) -> Tokens:
        known = request.token_ids and sum(map(len, request.token_ids)) // 4
        if request.prompts and type(long := request.prompts[0]) is LongPrompt:
            # Its one part serves as the one prompt, and is decoded only if a plugin reads it.
            total = -(-long.size // BYTES_PER_TOKEN)
            return Tokens(long, known or total, 0, total)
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
        return Tokens(prompts[:MAX_PROMPTS], known or total, media, total)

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
