"""A request as routing sees it, and the refusal that ends one early."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from warmroute.core.api.miss_causes import MissCause

# Exact for token ids, and about right for English.
BYTES_PER_TOKEN = 4
DEFAULT_TENANT = "default-flow"
# Stands for a field that a body lacks, where that differs from null.
NOT_GIVEN = object()
# Far beyond any real count. It keeps a faulty peer's numbers from overflowing running totals.
MOST_TOKENS = 1 << 40
# Coding agents give up after 300 s of silence. This leaves a minute for the prefill.
DEFAULT_MAX_PAUSE_SECONDS = 240.0
# As for a tenant that a client names. Session ids are far shorter.
MAX_SESSION_CHARS = 256
# What is kept of a model's or adapter's name, which a client can make as long as a body.
MAX_NAME_CHARS = 200
# In `Request.session`, between a session's name and that of one of its sub-agents.
SUB_AGENT_MARK = " > "
# Engines cache whole blocks, and chat templates change a prompt's end. So a turn has not lost its
# cache if it computes fewer tokens again than both this number and this share of its history.
ROUNDING_TOKENS, ROUNDING_SHARE = 1024, 0.1


class Media(NamedTuple):
    """An image, video or sound in a prompt. A size of 0 is unknown."""

    kind: Literal["image", "video", "audio"]
    digest: bytes
    width: int = 0
    height: int = 0


# UTF-8 text, or token ids as four little-endian bytes each.
Prompt = Sequence[bytes | Media]


class History(NamedTuple):
    """What a turn repeats of its session's last. It is kept to tell what a lost cache cost."""

    # The name of the server that had it, which may be this turn's too.
    server: str
    # By the router's estimate, and as that server counted them; 0 if it did not say.
    tokens: int
    counted_tokens: int
    # The time for computing all of them again.
    prefill_seconds: float

    @property
    def token_ratio(self) -> float:
        """The server's tokens for each of the router's estimate. 1 if it did not say."""
        return self.counted_tokens / self.tokens if self.counted_tokens and self.tokens else 1.0

    def loss(self, estimate: int, cached: int | None, prompt: int | None) -> tuple[int, int]:
        """The tokens computed again, and of how many. A reply's counts outrank `estimate`."""
        if cached is None:
            had, lost = self.tokens, min(estimate, prompt or estimate)
        else:
            had = self.counted_tokens or self.tokens
            lost = min(had, prompt or had) - cached
        return (lost if lost > min(ROUNDING_TOKENS, ROUNDING_SHARE * had) else 0), had


def _on_no_server(_: object) -> bool:
    return False


@dataclass(slots=True, eq=False)
class Request:
    id: str = ""
    model: str = ""
    prompts: Sequence[Prompt] = field(default=(), repr=False)
    stream: bool = False
    max_output_tokens: int | None = None
    cache_salt: str = field(default="", repr=False)
    # Names are in lower case.
    headers: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)
    # Latency targets in seconds; 0 for none.
    ttft_target: float = 0.0
    tpot_target: float = 0.0
    arrived_at: float = 0.0
    # False for calls such as tokenize, which compute nothing and so warm no cache.
    runs_model: bool = True
    # False for embeddings too, which have no decode to split from their prefill.
    generates: bool = True
    # Under overload, higher priorities go first and tenants share. Below 0, it may be shed.
    priority: int = 0
    tenant: str = DEFAULT_TENANT
    # Of its body, in bytes.
    size: int = 0
    # The model that the client named, if `model` is a rewrite of it.
    client_model: str = ""
    # The engine's own tokens for each prompt, if they are known: four little-endian bytes each.
    token_ids: Sequence[bytes] = field(default=(), repr=False)
    # If a gateway narrows the choice: the addresses or hosts that it allows.
    subset: frozenset[str] | None = None
    # What plugins worked out from the prompt, kept so that a retry need not repeat it.
    derived: dict[object, Any] = field(default_factory=dict, repr=False)
    # What `model` stands for, set by the fleet before any plugin runs. `base_model` is empty if
    # no server says what it is, and `adapter` is empty unless `model` selects a LoRA adapter.
    base_model: str = ""
    adapter: str = ""
    # For an adapter of the catalog, its name there. `model` and `adapter` then name its version.
    catalog_name: str = ""
    # The stored response that it continues or asks about, such as /v1/responses/resp_1.
    stored_path: str = ""
    # `candidates.tag` of the server that has it, if that is known.
    stored_on: str = ""
    # Whether the router is to choose the id under which its server stores the reply.
    needs_stored_id: bool = False
    # The chain of stored responses that it opens or continues. Their ids carry it, and also a hash
    # of the model that a weighted rewrite chose for the chain.
    chain: bytes = b""
    chain_version: bytes = b""
    # Whether `session` only names the chain that may follow, so that its prompt may know better.
    session_is_provisional: bool = False
    # Whether its work goes on after the reply or a hang-up. It must then start only once.
    outlives_reply: bool = False
    # Whether its route or its stored response may be missing from a sound server.
    may_be_absent: bool = False
    # What would make its result differ if it were split into stages. Empty if nothing would.
    split_obstacle: str = ""
    # False where a server with only the decode role cannot compute a prompt.
    decoders_prefill: bool = True
    # An adapter that the body selects in a field of its own, such as SGLang's `lora_path`.
    # If that choice stands, `model` is base:adapter, whatever the body's `model` is.
    adapter_field: str = ""
    # The group of servers whose queue and limits it shares, which is named after a base model.
    group: str = ""
    # Every name in such fields, also those that routing cannot follow, as when prompts differ.
    adapter_field_names: tuple[str, ...] = ()
    # Whether one of those fields is TensorRT-LLM's `lora_request`.
    has_lora_request: bool = False
    # Its route's `Api.path`. Empty for one that only --allow-route knows.
    route: str = ""
    # False behind a gateway that takes only an address from the router, and so names no rank.
    may_name_rank: bool = True
    # The team whose key it carries. Empty without a teams file.
    team: str = ""
    # A stream's `stream_options`, as the client wrote them.
    stream_options: object = field(default=NOT_GIVEN, repr=False)
    # Whether the router may ask for several tokens in each event of its stream.
    may_batch_events: bool = False
    # Its prompts' tokens by their size, if the router counts tokens. It outlives the prompts.
    prompt_estimate: int = 0
    # Each keeps those of the given servers that may have it, or raises Refusal if none may.
    narrowers: tuple[Callable[[Sequence[Any]], Sequence[Any]], ...] = field(default=(), repr=False)
    # The conversation or agent that it continues; empty if that is not known. A team's begin with
    # the team's name, so that no other team can name them.
    session: str = ""
    # The longest that it may wait for room in a cache; 0 for never.
    max_pause_seconds: float = DEFAULT_MAX_PAUSE_SECONDS
    # Those that its session had cached, and that its server must compute again. An estimate.
    recomputed_tokens: int = 0
    # Set when it is sent, if it continues a session that the default policy follows.
    history: History | None = None
    # Set when it ends, if its session keeps missing a cache that has room for it.
    miss_cause: MissCause | None = None
    # Of the billing block in its system prompt, which `prompts` leaves out; 0 without one.
    billing_hash: int = 0
    # Whether a given server's engine would render that block, and whether it might move a system
    # message that this request has in mid-conversation to the front.
    renders_billing: Callable[[Any], bool] = field(default=_on_no_server, repr=False)
    may_move_system: Callable[[Any], bool] = field(default=_on_no_server, repr=False)
    # If it continues a stored response: those of its instructions and tools. An estimate.
    preamble_tokens: int = 0
    # Its priority is below 0 under the default policy, so it runs only in the room that is left.
    is_background: bool = False
    # How many times it was stopped to make room for others, and about how many tokens its client
    # had been sent by then. The next server reads those as part of the prompt.
    gave_way: int = 0
    progress_tokens: int = 0

    @property
    def stored_hit_tokens(self) -> int | None:
        """The predicted hit of a turn whose history is stored, and so is in no prefix index."""
        if not (self.stored_path and self.history):
            return None
        return round((self.history.tokens - self.recomputed_tokens) * self.history.token_ratio)

    # If it is a client's retry: the ids of the servers that failed the earlier tries.
    failed_on: frozenset[str] = frozenset()

    @property
    def root_session(self) -> str:
        """`session`, or for a sub-agent the session that started it."""
        return self.session.partition(SUB_AGENT_MARK)[0]

    def header(self, name: str) -> str:
        """The header's value, or "" without one."""
        return self.headers.get(name.lower().encode(), b"").decode("latin-1").strip()

    def forget_prompt(self) -> None:
        """Once the reply starts there is no retry, and a stream can outlive its prompt by far."""
        self.prompts = self.token_ids = ()
        self.stream_options = NOT_GIVEN
        self.derived.clear()

    def forget_text(self) -> None:
        """Once it has ended. What logs keep of it must be small, whatever the client sent."""
        self.forget_prompt()
        self.headers, self.subset, self.adapter_field_names = {}, None, ()
        self.cache_salt = self.adapter_field = self.split_obstacle = ""
        self.stored_path = self.stored_path[:MAX_NAME_CHARS]
        if len(self.model) > MAX_NAME_CHARS or self.client_model:
            # The other names are parts of these, or come from servers.
            self.model, self.adapter = self.model[:MAX_NAME_CHARS], self.adapter[:MAX_NAME_CHARS]
            self.client_model = self.client_model[:MAX_NAME_CHARS]
            self.base_model = self.base_model[:MAX_NAME_CHARS]


class Refusal(Exception):
    """An answer that the router gives itself. Raise it from a plugin to turn a request away."""

    def __init__(
        self, status: int, code: str, message: str, reason: str = "", retry_after_seconds: int = 1
    ) -> None:
        super().__init__(status, code, message, reason)
        self.status = status
        self.code = code
        self.message = message
        # The value of llm-d's x-llm-d-request-dropped-reason header.
        self.reason = reason
        # For a 429 or a 503.
        self.retry_after_seconds = retry_after_seconds
        # Whether clients are told not to try again. They take a 409 for a lock that will pass.
        self.is_final = status == 409

    def __str__(self) -> str:
        return self.message

    @property
    def blames_client(self) -> bool:
        """A 429 for overload has a `reason`. One for the client's own rate limit has none."""
        return 400 <= self.status < 500 and not self.reason


def model_unavailable(model: str) -> Refusal:
    message = f'No healthy server has the model "{model[:200]}".'
    return Refusal(503, "model_unavailable", message, "rejected-no-endpoints")


def model_not_found(model: str) -> Refusal:
    return Refusal(404, "model_not_found", f'The model "{model[:200]}" does not exist.')
