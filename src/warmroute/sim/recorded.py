"""The engine that a recording describes."""

from dataclasses import replace

from warmroute.sim.spec import EngineSpec
from warmroute.workload.setup import Setup

# With fewer timings, the learned speeds are still mostly the policy's first guesses.
LEAST_SAMPLES = 50


def has_speeds(setup: Setup) -> bool:
    return (
        setup.samples >= LEAST_SAMPLES and min(setup.step_seconds, setup.prefill_token_seconds) > 0
    )


def engine(setup: Setup, default: EngineSpec) -> EngineSpec:
    """`default` gives what the router did not know."""
    spec = replace(
        default,
        cache_tokens=setup.cache_tokens or default.cache_tokens,
        block_tokens=setup.block_tokens or default.block_tokens,
        adapter_slots=setup.adapter_slots or default.adapter_slots,
    )
    if not has_speeds(setup):
        return spec
    return replace(
        spec,
        step_seconds=setup.step_seconds,
        decode_seconds=setup.sequence_seconds,
        decode_context_seconds=setup.context_token_seconds,
        prefill_token_seconds=setup.prefill_token_seconds,
        prefill_position_seconds=setup.prefill_position_seconds,
        adapter_load_seconds=setup.adapter_load_seconds,
        latency_seconds=setup.latency_seconds,
        batch_tokens=max(setup.batch_tokens or spec.batch_tokens, spec.max_sequences),
    )
