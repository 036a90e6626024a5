"""One run of one policy, and its figures."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from benchmarks.agents.conditions import SERVERS, Setup
from benchmarks.agents.policies import TUNED
from benchmarks.agents.rivals.base import SessionPicker
from warmroute.report.steadiness import SCORED
from warmroute.sim.agent_experiment import AgentExperiment
from warmroute.sim.host_cache import HostCache
from warmroute.sim.simulation import SimulatedServer
from warmroute.workload import session_files
from warmroute.workload.agents import Agents
from warmroute.workload.catalog import Workload

# Lower seeds run the development sessions, and the others run the rest.
FIRST_HELD_OUT_SEED = 300
DEVELOPMENT_SESSIONS = TUNED / "agents-development-sessions.txt"
# The context of all three models. Longer turns are left out.
CONTEXT_TOKENS = 131_072
LONG_PROMPT_TOKENS = 80_000


class Run(NamedTuple):
    """Every policy gets the same sessions, in the same order, from one of these."""

    setup: Setup
    sessions: int
    seconds: float
    seed: int
    chats_per_second: float = 0.0


def figures(sessions_path, run, policy):
    setup, is_held_out = run.setup, run.seed >= FIRST_HELD_OUT_SEED
    experiment = _Experiment(
        workload=Workload("agents", ttft_target=setup.ttft_target, tpot_target=setup.tpot_target),
        servers=[SimulatedServer(setup.spec())] * SERVERS,
        requests=0,
        seed=run.seed,
        agents=_CountedAgents(replayed_sessions(sessions_path, is_held_out, setup.pause_seconds)),
        cached_tokens=setup.cached_tokens,
        pools_tiers=setup.pools_tiers,
        seconds=run.seconds,
        sends_ids=policy.sends_ids,
        chats_per_second=run.chats_per_second,
    )
    point, turns = experiment.record(policy.config, run.sessions)
    long, rest = [], []
    for turn in turns:
        if turn.arrived_at + (waited := turn.waited(run.seconds)) >= SCORED[0] * run.seconds:
            (long if turn.prompt_tokens > LONG_PROMPT_TOKENS else rest).append(waited)
    return {
        "turns_per_second": point.throughput,
        "mean_ttft": point.mean_ttft,
        "longest_ttft": point.longest_ttft,
        "on_target": point.attainment,
        "cached": point.hit_rate,
        "timeouts": point.timeouts,
        "long_over_rest": fmean(long or [0]) / fmean(rest),
        "chats_on_target": point.chat_attainment,
        "turns": point.turns,
    }


@dataclass(frozen=True)
class _CountedAgents(Agents):
    """Notes how many turns each replay has, so that the rivals know when it ends."""

    turn_counts: dict = field(default_factory=dict)

    def replays(self, seed, adapters=None):
        for session in super().replays(seed, adapters):
            self._count(session)
            yield session

    def _count(self, session):
        self.turn_counts[session.name] = len(session.turns)
        for turn in session.turns:
            for sub_agent in turn.sub_agents:
                self._count(sub_agent)


@dataclass(frozen=True, kw_only=True)
class _Experiment(AgentExperiment):
    pools_tiers: bool

    def simulation(self, config_text, length):
        simulation = super().simulation(config_text, length)
        if self.pools_tiers:
            _pool_tiers(list(simulation.engines.values()))
        for plugin in simulation.dispatcher.scheduler.plugins:
            if isinstance(plugin, SessionPicker):
                plugin.turns_left = self.agents.turn_counts
                for engine in simulation.engines.values():
                    engine.metrics = partial(_as_one_cache, engine.metrics)
        return simulation


def _pool_tiers(engines):
    spec, count = engines[0].spec, len(engines)
    tokens, speed = count * spec.host_cache_tokens, count * spec.restore_bytes_per_second
    pool = HostCache(replace(spec, host_cache_tokens=tokens, restore_bytes_per_second=speed))
    for engine in engines:
        engine.host_cache = pool


def _as_one_cache(scrape):
    """The rivals know of no tiers, so they are shown one cache as large as the largest."""
    metrics = scrape()
    if metrics.host_cache_tokens > metrics.cache_tokens:
        metrics.kv_usage *= metrics.cache_tokens / metrics.host_cache_tokens
        metrics.cache_tokens = metrics.host_cache_tokens
    return metrics


@cache
def replayed_sessions(path, is_held_out, pause_seconds):
    development = DEVELOPMENT_SESSIONS.read_text().split()
    chosen = [
        each for each in _read(path).sessions if (each.name not in development) == is_held_out
    ]
    return Agents(chosen).within(CONTEXT_TOKENS).with_pauses_cut(pause_seconds).sessions


_read = cache(session_files.read)
