"""The lines of a recording that describe the router's targets and its fleet."""

from typing import Annotated

import msgspec

# No real figure comes near these. They keep a damaged file from stalling the simulator.
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
KIND = "setup"


class Setup(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind", tag=KIND):
    """What one worker knew at one time. 0 stands for not known."""

    ttft_target_ms: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 0.0
    tpot_target_ms: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 0.0
    # Base models. With several, the rest is of the one with the most timings.
    models: _Count = 0
    # In service, and how many of those only prefill.
    servers: _Count = 0
    prefill_servers: _Count = 0
    # Of the median server.
    cache_tokens: _Count = 0
    block_tokens: _Count = 0
    adapter_slots: _Count = 0
    # The timings behind the learned figures that follow.
    samples: _Count = 0
    batch_tokens: _Count = 0
    step_seconds: _Seconds = 0.0
    sequence_seconds: _Seconds = 0.0
    context_token_seconds: _Seconds = 0.0
    prefill_token_seconds: _Seconds = 0.0
    prefill_position_seconds: _Seconds = 0.0
    adapter_load_seconds: _Seconds = 0.0
    latency_seconds: _Seconds = 0.0
