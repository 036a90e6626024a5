"""The learned speeds, as the count of desired servers needs them."""

from collections.abc import Iterable

from warmroute.core.api.plugin import Plugin
from warmroute.core.autoscaling.demand import Learned
from warmroute.core.autoscaling.sizing import RequestCost
from warmroute.core.prediction.self_check import DOUBTFUL_ERROR, SAMPLES_TO_TRUST, USELESS_ERROR
from warmroute.core.prediction.speeds import LearnedSpeeds, learned_speeds
from warmroute.core.prediction.timing import SEQUENCE_TOKENS, STEPS_TO_FIRST_TOKEN

# Past this, the policy itself routes most requests without its predictions.
LARGEST_TRUSTED_ERROR = (DOUBTFUL_ERROR + USELESS_ERROR) / 2


def trusted_costs(plugins: Iterable[Plugin]) -> dict[str, Learned]:
    """By base model. A model is left out while the policy distrusts what it has learned."""
    return {
        model: Learned(_cost(each), each.paces)
        for model, each in learned_speeds(plugins).items()
        if each.samples >= SAMPLES_TO_TRUST and each.error <= LARGEST_TRUSTED_ERROR
    }


def _cost(learned: LearnedSpeeds) -> RequestCost:
    speeds, prompt, answer = learned.speeds, learned.prompt_tokens, learned.answer_tokens
    cached = max(prompt - learned.prefill_tokens, 0)
    prefill = speeds.prefill_seconds(cached, learned.prefill_tokens)
    sequence = answer * SEQUENCE_TOKENS * speeds.context_token
    steps = STEPS_TO_FIRST_TOKEN + learned.prefill_tokens / learned.batch_tokens
    return RequestCost(
        prefill_seconds=prefill,
        cached_seconds=speeds.prefill_seconds(0, cached),
        decode_seconds=max(learned.work_seconds - prefill, 0) + sequence,
        step_seconds=speeds.step,
        latency_seconds=speeds.latency + steps * speeds.step,
        prompt_tokens=prompt,
        answer_tokens=answer,
    )
