"""The learned speeds, as the count of desired servers needs them."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from warmroute.core.api.plugin import Plugin
from warmroute.core.autoscaling.closed_loop import Agents
from warmroute.core.autoscaling.demand import Learned
from warmroute.core.autoscaling.sizing import LATE_SHARE, RequestCost
from warmroute.core.prediction.load import ModelGroup
from warmroute.core.prediction.self_check import DOUBTFUL_ERROR, SAMPLES_TO_TRUST, USELESS_ERROR
from warmroute.core.prediction.speeds import LearnedSpeeds, learned_speeds, model_groups
from warmroute.core.prediction.timing import SEQUENCE_TOKENS, STEPS_TO_FIRST_TOKEN

# Past this, the policy itself routes most requests without its predictions.
LARGEST_TRUSTED_ERROR = (DOUBTFUL_ERROR + USELESS_ERROR) / 2
# Sessions are a closed loop if this share of their turns has a next one. Of agents' turns, over
# nine in ten have, and of long chats' about half.
LEAST_RETURN_SHARE = 0.75
# Of the turns that continue a session, the share that is to find its cache. The rest come after
# the longest pauses, and to keep those warm would take far more memory than it saves.
WARM_SHARE = 1 - 2 * LATE_SHARE


def trusted_costs(plugins: Sequence[Plugin]) -> dict[str, Learned]:
    """By base model. While the policy distrusts a model's speeds, it gives at most its agents."""
    groups = model_groups(plugins)
    found = {}
    for model, each in learned_speeds(plugins).items():
        agents = _agents(groups[model], each)
        is_trusted = each.samples >= SAMPLES_TO_TRUST and each.error <= LARGEST_TRUSTED_ERROR
        if is_trusted or agents:
            found[model] = Learned(_cost(each), each.paces, agents, is_trusted)
    return found


def _agents(group: ModelGroup, learned: LearnedSpeeds) -> Agents | None:
    traffic, speeds = group.sessions, learned.speeds
    pauses, others = traffic.pauses, traffic.others
    ended_share = pauses.still_idle(inf)
    has_size = any(server.endpoint.metrics.cache_tokens for server in group.servers)
    if 1 - ended_share < LEAST_RETURN_SHARE or (has_size and not traffic.worth_keeping):
        return None

    def cost_of(prompt: float, new: float, answer: float) -> RequestCost:
        work = speeds.prefill_seconds(prompt - new, new)
        work += answer * (prompt + answer / 2) * speeds.context_token
        sizes = replace(learned, prompt_tokens=prompt, prefill_tokens=new, answer_tokens=answer)
        return _cost(replace(sizes, work_seconds=work))

    longest, kept_for = pauses.lengths[-1], pauses.lengths[int(WARM_SHARE * len(pauses.lengths))]
    prompt, answer, shared = traffic.prompts.mean, traffic.answers.mean, traffic.shared_tokens
    turn = cost_of(prompt, min(traffic.growth.mean, prompt), answer)
    cold_seconds = pauses.still_idle(kept_for) * traffic.cold_seconds(speeds)
    engine_tokens_each = 1 / traffic.capacity(1)
    return Agents(
        turns_sent=traffic.turns_sent,
        running=sum(server.sessions.running_turns for server in group.servers),
        turn_cost=turn._replace(prefill_seconds=turn.prefill_seconds + cold_seconds),
        other_cost=cost_of(others.prompt, others.new, others.answer) if others.count else None,
        pause_seconds=max(pauses.mean_seconds(longest) - ended_share * longest, 0.0),
        kept_seconds=pauses.mean_seconds(kept_for),
        own_tokens=max(prompt + answer - shared, 1.0) * engine_tokens_each,
        shared_tokens=shared * engine_tokens_each,
    )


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
