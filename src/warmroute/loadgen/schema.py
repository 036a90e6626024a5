"""inference-perf's config file. Keys marked "ours" are additions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from warmroute.core import Parameters
from warmroute.core.parameters import ignored

MAX_TOKENS = 2_000_000
MAX_REQUESTS = 20_000_000


class Section(Parameters):
    model_config = ConfigDict(alias_generator=None)


def _one_of(supported: tuple[str, ...], unsupported: tuple[str, ...] = ()) -> BeforeValidator:
    def check(given: object) -> object:
        if str(given).lower() in unsupported:
            raise ValueError(f'"{given}" is not supported; these are: {", ".join(supported)}')
        return next((name for name in supported if name.lower() == str(given).lower()), given)

    return BeforeValidator(check)


class Distribution(Section):
    type: Literal["normal", "skew_normal", "lognormal", "uniform", "poisson", "fixed"] = "normal"
    min: int = Field(10, ge=0, le=MAX_TOKENS)
    max: int = Field(1024, ge=0, le=MAX_TOKENS)
    mean: float = Field(512, ge=0, le=MAX_TOKENS)
    std_dev: float = Field(200, ge=0, le=MAX_TOKENS)
    variance: float | None = Field(None, ge=0, le=MAX_TOKENS**2)
    skew: float = Field(0, ge=-1000, le=1000)
    total_count: Any = ignored("each request draws its own length")

    @model_validator(mode="before")
    @classmethod
    def _from_a_number(cls, given: object) -> object:
        if isinstance(given, int) and not isinstance(given, bool):
            if not 0 <= given <= MAX_TOKENS:
                raise ValueError(f"should be from 0 to {MAX_TOKENS:,} tokens")
            return {"type": "fixed", "mean": given, "min": given, "max": given}
        return given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


def fixed(tokens: int) -> Distribution:
    return Distribution.model_validate(tokens)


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
    max_turns: int = Field(10, ge=1, le=1000)  # ours


DATA_TYPES = ("mock", "random", "synthetic", "shared_prefix", "shareGPT", "jsonl", "workload")
_OTHER_DATA = (
    *("cnn_dailymail", "billsum_conversations", "infinity_instruct", "visionarena"),
    *("conversation_replay", "otel_trace_replay", "weka_trace_replay"),
)


class Data(Section):
    type: Annotated[
        Literal["mock", "random", "synthetic", "shared_prefix", "shareGPT", "jsonl", "workload"],
        _one_of(DATA_TYPES, _OTHER_DATA),
    ] = "mock"
    path: str = ""
    corpus_file_path: str = ""
    input_distribution: Distribution = Field(default_factory=Distribution)
    output_distribution: Distribution = Field(default_factory=Distribution)
    shared_prefix: SharedPrefix = Field(default_factory=SharedPrefix)
    trace: Trace | None = None
    workload: str = ""  # ours
    trace_time_unit: Literal["s", "ms", "us", "ns"] | None = None  # ours
    trace_block_tokens: int | None = Field(None, ge=1, le=10_000_000)  # ours
    read_requests: int | None = Field(None, ge=2)  # ours
    use_chat_template: Any = ignored("use api.type chat, and the server applies its template")
    multimodal: Any = ignored("only text is sent")
    conversation_replay: Any = ignored("that data type is not supported")
    otel_trace_replay: Any = ignored("that data type is not supported")
    weka_trace_replay: Any = ignored("that data type is not supported")


class Share(Section):
    name: str = Field(min_length=1)
    split: float = Field(ge=0)
    data: Data | None = None  # ours


class Stage(Section):
    rate: float | None = Field(None, gt=0, le=1_000_000)
    duration: float | None = Field(None, gt=0, le=10_000_000)
    num_requests: int | None = Field(None, ge=1, le=MAX_REQUESTS)
    concurrency_level: int | None = Field(None, ge=1, le=100_000)

    @property
    def count(self) -> int:
        return self.num_requests or int((self.rate or 0) * (self.duration or 0) + 1e-9)


class Sweep(Section):
    num_stages: int = Field(16, ge=2, le=100)
    stage_duration: float = Field(180, gt=0, le=100_000)
    type: Any = ignored("rates are found by bisection")
    num_requests: Any = ignored("there is no separate probe")
    timeout: Any = ignored("there is no separate probe")
    saturation_percentile: Any = ignored("capacity is where 90% meet the goodput constraints")


LOAD_TYPES = ("constant", "poisson", "concurrent", "trace_replay")


class Load(Section):
    type: Annotated[
        Literal["constant", "poisson", "concurrent", "trace_replay"],
        _one_of(LOAD_TYPES, ("trace_session_replay",)),
    ] = "constant"
    stages: list[Stage] = Field(default_factory=list, max_length=1000)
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


class Api(Section):
    type: Annotated[
        Literal["completion", "chat"], _one_of(("completion", "chat"), ("anthropic_messages",))
    ] = "completion"
    streaming: bool = False
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    response_format: Any = ignored("answers are free text")
    slo_unit: Any = ignored("targets come from report.goodput")
    slo_ttft_header: Any = ignored("targets come from report.goodput")
    slo_tpot_header: Any = ignored("targets come from report.goodput")
    session_id_header_key: str = Field("", pattern=r"^[A-Za-z0-9_-]*$")
    session_token_header_key: Any = ignored("a turn does not wait for the reply before it")


class Server(Section):
    type: Annotated[
        Literal["vllm", "sglang", "tgi"], _one_of(("vllm", "sglang", "tgi"), ("mock",))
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
