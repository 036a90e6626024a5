"""The policies that meet, as configs, and the settings that each rival is tuned over."""

from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.agents.rivals import ProgressTtl, SessionPin, ThunderAgent
from warmroute.config.loader import preset_text

TUNED = Path(__file__).parents[1] / "tuned"
PRESETS = ("cache-aware", "llm-d-recommended", "llm-d", "lmetric", "dynamo")
# What `warmroute tune` made of two of them.
TUNED_PRESETS = ("conversation-cache-aware-tuned", "conversation-llm-d-recommended-tuned")
ADMITTING = (ThunderAgent.type, ProgressTtl.type)
# A batch of agents at the knee, at which the bend in a step's time is taken.
DECODING_REQUESTS = 4

# The best of seven settings of the real vllm-router over HTTP.
PROGRESS_TTL = {
    "bindingStrategy": "least_program_count",
    "highWatermarkRatio": 0.9,
    "lowWatermarkRatio": 0.7,
    "maxSegmentRounds": 40,
    "statsWindowSize": 20,
    "maxActingTtlSeconds": 20,
}
_DEAR_MISSES = {"missCostFactor": 5}
_BALANCED = {"globalQueue": True, "bindingStrategy": "reasoning_token_balance"}
_NEARLY_FULL = {"highWatermarkRatio": 1.0, "lowWatermarkRatio": 0.85}
SETTINGS = {
    SessionPin.type: [{"load": load} for load in ("sessions", "tokens", "requests")],
    ThunderAgent.type: [
        {},
        {"intervalSeconds": 1},
        {"intervalSeconds": 1, "actingTokenWeight": 1.5},
        {"intervalSeconds": 1, "actingTokenWeight": 0.5},
        {"actingTokenDecay": True},
    ],
    ProgressTtl.type: [
        PROGRESS_TTL,
        PROGRESS_TTL | _DEAR_MISSES,
        PROGRESS_TTL | _DEAR_MISSES | _NEARLY_FULL,
        PROGRESS_TTL | _DEAR_MISSES | _NEARLY_FULL | _BALANCED,
        PROGRESS_TTL | _DEAR_MISSES | _NEARLY_FULL | _BALANCED | {"maxSegmentRounds": 14},
        {"bindingStrategy": "least_program_count"},
    ],
}


class Policy(NamedTuple):
    name: str
    config: str
    sends_ids: bool = True


OURS = Policy("ours", preset_text("default"))
OURS_WITHOUT_IDS = Policy("ours, no ids", OURS.config, sends_ids=False)


def preset(name):
    text = (TUNED / f"{name}.yaml").read_text() if name in TUNED_PRESETS else preset_text(name)
    return Policy(name, text)


def rival(name, settings, spec):
    if name == ProgressTtl.type:
        settings = settings | {"costs": true_costs(spec)}
    config = {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [{"type": name, "parameters": settings}],
    }
    return Policy(name, yaml.safe_dump(config))


def true_costs(spec):
    full_step = spec.step_seconds + spec.bend_seconds(spec.batch_tokens)
    each_token = (full_step + spec.prefill_chunk_seconds) / spec.batch_tokens
    return {
        "prefillSeconds": spec.step_seconds,
        "prefillTokenSeconds": spec.prefill_token_seconds + each_token,
        "prefillSquaredTokenSeconds": spec.prefill_position_seconds / 2,
        "stepSeconds": spec.step_seconds + spec.bend_seconds(DECODING_REQUESTS),
        "stepRequestSeconds": spec.decode_seconds,
        "stepContextTokenSeconds": spec.decode_context_seconds,
    }
