"""A copy of what has been learned about each model's servers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from warmroute.core.api.plugin import Plugin
from warmroute.core.prediction.load import ModelGroup
from warmroute.core.prediction.self_check import Mode
from warmroute.core.prediction.timing import Speeds


class LearnsSpeeds:
    """Marks the plugin that switches prediction on, and feeds it with requests."""

    # By base model; "" for servers that list none. Only servers add names, never clients.
    groups: dict[str, ModelGroup]


@dataclass(frozen=True)
class LearnedSpeeds:
    """A copy, which later requests do not change."""

    # Of the model's median server.
    speeds: Speeds
    # The prompt tokens that its engines take in one step.
    batch_tokens: float
    # By server name: how many times longer than the median it takes to decode, and to prefill.
    paces: Mapping[str, tuple[float, float]]
    # The timings behind these, and the self-check's error. With few samples they are guesses.
    samples: int
    error: float
    # Means of recent requests. `prefill_tokens` is what the best cache hit left to compute.
    prompt_tokens: float
    prefill_tokens: float
    answer_tokens: float
    # Seconds of a server's time that such a request takes, beyond the steps' fixed part.
    work_seconds: float
    mode: Mode = Mode.PREDICTIVE


def learned_speeds(plugins: Iterable[Plugin]) -> dict[str, LearnedSpeeds]:
    """By base model; "" for servers that list none. Empty if the config learns no speeds."""
    return {model: _copy(group) for model, group in model_groups(plugins).items()}


def model_groups(plugins: Iterable[Plugin]) -> dict[str, ModelGroup]:
    """Those that have servers. They are no copies."""
    tracker = next((plugin for plugin in plugins if isinstance(plugin, LearnsSpeeds)), None)
    groups = tracker.groups if tracker else {}
    return {model: group for model, group in groups.items() if group.servers}


def _copy(group: ModelGroup) -> LearnedSpeeds:
    timing, traffic = group.timing, group.traffic
    speeds = timing.speeds
    return LearnedSpeeds(
        speeds,
        1 / timing.steps_per_prefill_token,
        {each.endpoint.name: (each.pace.decode, each.pace.prefill) for each in group.servers},
        timing.samples,
        group.check.error,
        traffic.prompt_tokens,
        traffic.prefill_tokens,
        traffic.answer_tokens,
        traffic.mean_work_seconds(speeds),
        group.check.mode,
    )
