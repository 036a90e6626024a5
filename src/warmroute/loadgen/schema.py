"""inference-perf's config file. Keys marked "ours" are additions."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from warmroute.core.api.parameters import ignored
from warmroute.loadgen.schema_base import MAX_TOKENS, Amount, Distribution, Section, fixed, one_of
from warmroute.loadgen.schema_media import Multimodal, VisionArena

MAX_REQUESTS = 20_000_000
MAX_STAGES = 1000
API_TYPES = ("completion", "chat", "messages", "responses")


class Trace(Section):
    file: str
    format: Literal["AzurePublicDataset", "Mooncake"] | None = None


class SharedPrefix(Section):
    num_unique_system_prompts: int | None = Field(None, ge=1, le=1_000_000)
    num_groups: int = Field(10, ge=1, le=1_000_000)
    num_users_per_system_prompt: int | None = Field(None, ge=1, le=1_000_000)
    num_prompts_per_group: int = Field(10, ge=1, le=1_000_000)
    system_prompt_len: Distribution = Field(default_factory=lambda: fixed(100))
    question_len: Distribution = Field(default_factory=lambda: fixed(50))
    output_len: Distribution = Field(default_factory=lambda: fixed(50))
    question_distribution: Distribution | None = None
    output_distribution: Distribution | None = None
    seed: int | None = None
    enable_multi_turn_chat: bool = False
    multimodal: Multimodal | None = None
    max_turns: int = Field(10, ge=1, le=1000)  # ours

    @property
    def groups(self) -> int:
        return self.num_unique_system_prompts or self.num_groups

    @property
    def users(self) -> int:
        return self.groups * (self.num_users_per_system_prompt or self.num_prompts_per_group)

    @property
    def names_its_users(self) -> bool:
        return any(name.startswith("num_") for name in self.model_fields_set)

    @property
    def questions(self) -> Distribution:
        return self.question_distribution or self.question_len

    @property
    def outputs(self) -> Distribution:
        return self.output_distribution or self.output_len


class ConversationReplay(Section):
    seed: int | None = None
    num_conversations: int = Field(200, ge=1, le=1_000_000)
    shared_system_prompt_len: int = Field(8359, ge=0, le=MAX_TOKENS)
    dynamic_system_prompt_len: Distribution = Field(default_factory=lambda: fixed(0))
    turns_per_conversation: Distribution = Field(default_factory=lambda: fixed(10))
    input_tokens_per_turn: Distribution = Field(default_factory=lambda: fixed(512))
    output_tokens_per_turn: Distribution = Field(default_factory=lambda: fixed(256))
    tool_call_latency_sec: Amount | None = None
    max_model_len: int | None = Field(None, ge=1)


DataType = Literal[
    "mock",
    "random",
    "synthetic",
    "shared_prefix",
    "conversation_replay",
    "shareGPT",
    "cnn_dailymail",
    "billsum_conversations",
    "infinity_instruct",
    "visionarena",
    "jsonl",  # ours
    "workload",  # ours
]
TEXT_SETS = ("shareGPT", "jsonl", "cnn_dailymail", "billsum_conversations", "infinity_instruct")
DATA_SETS = (*TEXT_SETS, "visionarena")
_SESSION_DATA = ("otel_trace_replay", "weka_trace_replay", "synthetic_agentic")


class Data(Section):
    type: Annotated[DataType, one_of(get_args(DataType), _SESSION_DATA)] = "mock"
    path: str = ""
    corpus_file_path: str = ""
    input_distribution: Distribution = Field(default_factory=Distribution)
    output_distribution: Distribution = Field(default_factory=Distribution)
    shared_prefix: SharedPrefix = Field(default_factory=SharedPrefix)
    conversation_replay: ConversationReplay = Field(default_factory=ConversationReplay)
    visionarena: VisionArena = Field(default_factory=VisionArena)
    multimodal: Multimodal | None = None
    trace: Trace | None = None
    workload: str = ""  # ours
    trace_time_unit: Literal["s", "ms", "us", "ns"] | None = None  # ours
    trace_block_tokens: int | None = Field(None, ge=1, le=10_000_000)  # ours
    trace_prompts: Literal["added", "whole"] | None = None  # ours
    read_requests: int | None = Field(None, ge=2)  # ours
    use_chat_template: Any = ignored("use api.type chat, and the server applies its template")
    synthetic_agentic: Any = ignored("that data type is not supported")
    otel_trace_replay: Any = ignored("that data type is not supported")
    weka_trace_replay: Any = ignored("that data type is not supported")

    @property
    def has_conversations(self) -> bool:
        if self.type == "shared_prefix":
            return self.shared_prefix.enable_multi_turn_chat
        return self.type == "conversation_replay" or (self.is_data_set and not self.has_media)

    @property
    def is_data_set(self) -> bool:
        return self.type in DATA_SETS

    @property
    def draws_answer_lengths(self) -> bool:
        """Rather than take those of a data set's recorded answers."""
        return self.type in ("shareGPT", "jsonl") and "output_distribution" in self.model_fields_set

    @property
    def bounds_rows_by(self) -> list[str]:
        """The distributions whose min and max choose among a data set's rows."""
        keys = ["input_distribution"] + ["output_distribution"] * (not self.draws_answer_lengths)
        return [key for key in keys if self.type in TEXT_SETS and key in self.model_fields_set]

    @property
    def has_media(self) -> bool:
        in_prefix = self.type == "shared_prefix" and self.shared_prefix.multimodal
        return bool(self.multimodal or in_prefix or self.type == "visionarena")


class Share(Section):
    name: str = Field(min_length=1)
    split: float = Field(ge=0)
    data: Data | None = None  # ours


class Stage(Section):
    rate: float | None = Field(None, gt=0, le=1_000_000)
    duration: float | None = Field(None, gt=0, le=10_000_000)
    num_requests: int | None = Field(None, ge=1, le=MAX_REQUESTS)
    concurrency_level: int | None = Field(None, ge=1, le=100_000)
    sessions: int | None = Field(None, ge=1, le=100_000)  # ours

    @property
    def count(self) -> int:
        return self.num_requests or int((self.rate or 0) * (self.duration or 0) + 1e-9)


class Sweep(Section):
    # By default, at most 16 in a search for capacity, and 5 up to saturation.
    num_stages: int | None = Field(None, ge=1, le=100)
    stage_duration: float = Field(180, gt=0, le=100_000)
    # The rest are for a sweep without targets.
    type: Annotated[Literal["linear", "geometric"], one_of(("linear", "geometric"))] = "linear"
    num_requests: int = Field(2000, ge=2, le=MAX_REQUESTS)
    timeout: float = Field(60, gt=0, le=100_000)
    saturation_percentile: float = Field(95, ge=0, le=100)


# The last is ours.
LoadType = Literal["constant", "poisson", "concurrent", "trace_replay", "sessions"]


class Load(Section):
    type: Annotated[LoadType, one_of(get_args(LoadType), ("trace_session_replay",))] = "constant"
    stages: list[Stage] = Field(default_factory=list, max_length=MAX_STAGES)
    interval: float = Field(1, ge=0, le=100_000)
    num_workers: int | None = Field(None, ge=0, le=256)
    request_timeout: float = Field(600, gt=0)
    base_seed: int | None = Field(None, ge=0)
    lora_traffic_split: list[Share] = Field(default_factory=list)
    traffic_split: list[Share] = Field(default_factory=list)
    trace: Trace | None = None
    sweep: Sweep | None = None
    worker_max_concurrency: Any = ignored("a cap would turn an open loop into a closed one")
    worker_max_tcp_connections: Any = ignored("a cap would turn an open loop into a closed one")
    circuit_breakers: Any = ignored("circuit breakers are not supported")
    # ours
    arrivals: Literal["poisson", "even", "bursty"] = "poisson"
    warmup: float = Field(0, ge=0, le=100_000)
    zipf: float | None = Field(None, ge=0, le=20)
    real_answers: bool = False
    think_time: Amount | None = None
    users: int | None = Field(None, ge=1, le=1_000_000)
    cut_pauses: float | None = Field(None, gt=0)

    def waits_for_answers(self, data: Data) -> bool:
        return data.type == "conversation_replay" or (self.real_answers and data.has_conversations)


class ResponseFormat(Section):
    type: Literal["json_schema", "json_object"] = "json_schema"
    name: str = "structured_output"
    json_schema: dict[str, JsonValue] | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_needs_one(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given with the type json_schema, and only then")
        return self


class Api(Section):
    type: Annotated[
        Literal["completion", "chat", "messages", "responses"],
        one_of(API_TYPES),
        # inference-perf's name for it.
        BeforeValidator(lambda name: "messages" if name == "anthropic_messages" else name),
    ] = "completion"
    streaming: bool = False
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    response_format: ResponseFormat | None = None
    slo_unit: Any = ignored("targets come from report.goodput")
    slo_ttft_header: Any = ignored("targets come from report.goodput")
    slo_tpot_header: Any = ignored("targets come from report.goodput")
    session_id_header_key: str = Field("", pattern=r"^[A-Za-z0-9_-]*$")
    session_token_header_key: str = Field("", pattern=r"^[A-Za-z0-9_-]*$")


class Server(Section):
    type: Annotated[
        Literal["vllm", "sglang", "tgi"], one_of(("vllm", "sglang", "tgi"), ("mock",))
    ] = "vllm"
    base_url: str
    model_name: str = ""
    ignore_eos: bool = True
    api_key: str = Field("", repr=False)
    cert_path: str = ""
    key_path: str = ""
    ca_path: str = ""  # ours


class Tokenizer(Section):
    pretrained_model_name_or_path: str = ""
    token: str = Field("", repr=False)
    trust_remote_code: Any = ignored("no code is ever downloaded")


class Lifecycle(Section):
    summary: bool = True
    per_stage: bool = True
    per_request: bool = False
    per_adapter: bool = True
    per_adapter_stage: bool = False
    percentiles: list[Annotated[float, Field(ge=0, le=100)]] = Field(
        default_factory=lambda: [0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9]
    )
    use_server_output_tokens: Any = ignored("the server's count is always preferred")


class Goodput(Section):
    constraints: dict[
        Literal["ttft", "tpot", "itl", "ntpot", "request_latency"], Annotated[float, Field(gt=0)]
    ] = Field(default_factory=dict)


class Report(Section):
    request_lifecycle: Lifecycle = Field(default_factory=Lifecycle)
    goodput: Goodput = Field(default_factory=Goodput)
    prometheus: Any = ignored("no Prometheus server is queried")
    session_lifecycle: Any = ignored("sessions are not reported")


class LocalStorage(Section):
    path: str = "reports-{timestamp}"
    report_file_prefix: str = Field("", pattern=r"^[^/\x00]*$", max_length=64)


class Storage(Section):
    local_storage: LocalStorage = Field(default_factory=LocalStorage)
    google_cloud_storage: Any = ignored("reports are only written locally")
    simple_storage_service: Any = ignored("reports are only written locally")


class BenchConfig(Section):
    version: Literal[1] = 1  # ours
    load: Load = Field(default_factory=Load)
    data: Data = Field(default_factory=Data)
    api: Api = Field(default_factory=Api)
    server: Server
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    report: Report = Field(default_factory=Report)
    storage: Storage = Field(default_factory=Storage)
    metrics: Any = ignored("no Prometheus server is queried")
    circuit_breakers: Any = ignored("circuit breakers are not supported")
