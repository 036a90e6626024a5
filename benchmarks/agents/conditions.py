"""The fleets, and the loads that each is put under."""

from dataclasses import dataclass, field, replace

from warmroute.sim import profiles

SERVERS, BATCH_TOKENS = 4, 1024
SHORT_PAUSE_SECONDS, LONG_PAUSE_SECONDS = 10, 300
# Multiples of the knee.
LOADS = (0.8, 1.5, 2, 4)
# Enough for several hundred chats in a run, and a few percent of the fleet's work.
CHATS_PER_SECOND = 0.2


@dataclass(frozen=True)
class Setup:
    """A fleet and a pace of work. Each has its own knee."""

    name: str
    profile: str
    ttft_target: float
    tpot_target: float
    pause_seconds: float
    # The setup whose settings the rivals keep here. Without one, they are tuned on this.
    tuned_like: str = ""
    # Pairs of a field of `EngineSpec` and its value, for servers that differ from their profile.
    engine_changes: tuple = ()
    # Whether replies say how much of the prompt was cached. The name tells such setups apart.
    cached_tokens: bool = field(default=True, repr=False)
    # The servers' CPU tiers are one, as if pulling from a peer cost no more than a restore.
    pools_tiers: bool = field(default=False, repr=False)

    def spec(self):
        changes = {"batch_tokens": BATCH_TOKENS, **dict(self.engine_changes)}
        return replace(profiles.load(self.profile), **changes)


@dataclass(frozen=True)
class Condition:
    setup: Setup
    load: float
    chats_per_second: float = 0.0

    @property
    def name(self):
        return f"{self.setup.name}-x{self.load:g}{'-chats' if self.chats_per_second else ''}"


# The larger models take a little over twice as long for a step, and get twice the time.
SETUPS = [
    Setup("llama8b-10s", "llama8b-h100", 5.0, 0.05, SHORT_PAUSE_SECONDS),
    Setup("llama8b-300s", "llama8b-h100", 5.0, 0.05, LONG_PAUSE_SECONDS),
    Setup("qwen32b-10s", "qwen32b-h100x2", 10.0, 0.1, SHORT_PAUSE_SECONDS, "llama8b-10s"),
    Setup("qwen32b-300s", "qwen32b-h100x2", 10.0, 0.1, LONG_PAUSE_SECONDS, "llama8b-300s"),
    Setup("llama70b-10s", "llama70b-h100x4", 10.0, 0.1, SHORT_PAUSE_SECONDS, "llama8b-10s"),
    Setup("llama70b-300s", "llama70b-h100x4", 10.0, 0.1, LONG_PAUSE_SECONDS, "llama8b-300s"),
]
CONDITIONS = [Condition(setup, load) for setup in SETUPS for load in LOADS]
CONDITIONS += [Condition(setup, 2, CHATS_PER_SECOND) for setup in SETUPS[:2]]
