"""Body fields that tell an engine which peer or rank to use. Only the router may set them."""

from warmroute.core import Refusal
from warmroute.wire.apis import Api
from warmroute.wire.prompts import Fields

NAMES = frozenset(
    {
        # vLLM
        "kv_transfer_params",
        "ec_transfer_params",
        # SGLang
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "decode_tp_size",
        "data_parallel_rank",
        "routed_dp_rank",
        "disagg_prefill_dp_rank",
        "encoder_urls",
        "encoder_handoff",
        "need_wait_for_mm_inputs",
        "num_items_assigned",
        "http_worker_ipc",
        "kv_router_hint",
        "supernode_peer",
        # SGLang and TensorRT-LLM
        "kv_hints",
        # TensorRT-LLM
        "disaggregated_params",
    }
)
# Objects whose fields an engine hands on to its KV connector. They may hold one another.
_HOLDERS = frozenset({"vllm_xargs", "sampling_params", "extra_args", "custom_params"})


def refuse_nested(fields: Fields, api: Api) -> None:
    """Raises Refusal. No client sends one there by habit, so it is not quietly removed."""
    for holder in _HOLDERS.intersection(fields):
        _refuse_in(fields[holder], holder)
    if api.fields_in:
        _refuse_in(fields.get(api.fields_in), api.fields_in)


def not_allowed(place: str) -> Refusal:
    return Refusal(400, "peer_not_allowed", f"Only the router may set {place}.")


def _refuse_in(value: object, place: str) -> None:
    # SGLang takes a list, with an object for each prompt.
    for inner in value if type(value) is list else (value,):
        if type(inner) is dict:
            if named := NAMES.intersection(inner):
                raise not_allowed(f"{place}.{min(named)}")
            for holder in _HOLDERS.intersection(inner):
                _refuse_in(inner[holder], f"{place}.{holder}")
