"""Which requests give the same result when one server computes the prompt and another the rest.

Each function names what stands in the way of a split, or gives "" if nothing does.
"""

from collections.abc import Callable, Mapping
from typing import Any

from warmroute.wire.apis import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    SGLANG_GENERATE,
    VLLM_GENERATE,
    Api,
)
from warmroute.wire.prompts import Fields

Rules = Callable[[Fields, Api], str]
# By field, a test that its value must pass. A null value always does.
Tests = Mapping[str, Callable[[Any], bool]]

# These shape the prompt alike on both servers, act only on new tokens, or are only labels. The
# peer fields are removed from a client's body.
_HARMLESS_NAMES = """
    model messages input instructions system token_ids suffix documents tool_choice
    parallel_tool_calls add_generation_prompt continue_final_message add_special_tokens
    chat_template chat_template_kwargs media_io_kwargs mm_processor_kwargs truncation_side
    cache_salt

    max_tokens max_completion_tokens max_output_tokens min_tokens ignore_eos stop stop_sequences
    stop_token_ids temperature top_p top_k min_p seed frequency_penalty presence_penalty
    repetition_penalty repetition_detection length_penalty logit_bias allowed_token_ids bad_words
    watermarking response_format structured_outputs text output_config max_tool_calls
    guided_json guided_regex guided_choice guided_grammar verbosity
    reasoning reasoning_effort thinking thinking_token_budget include_reasoning reasoning_ended
    reasoning_parser_kwargs

    stream stream_options stream_interval logprobs top_logprobs logprob_token_ids flat_logprobs
    include detokenize skip_special_tokens spaces_between_special_tokens output_mode
    include_stop_str_in_output return_tokens_as_token_ids return_token_ids return_token_offsets
    return_prompt_text

    user metadata store service_tier priority request_id session_id safety_identifier
    prompt_cache_key prompt_cache_retention context_management cache_control
    kv_transfer_params ec_transfer_params bootstrap_host bootstrap_port bootstrap_room
"""
_HARMLESS = frozenset(_HARMLESS_NAMES.split())


def _is_one(count: Any) -> bool:
    return bool(count == 1)


def _is_off(switch: Any) -> bool:
    return not switch


def _is_one_prompt(given: Any) -> bool:
    if type(given) is not list:
        return type(given) is str
    return len(given) == 1 or (bool(given) and type(given[0]) is int)


def are_the_client_s(tools: Any) -> bool:
    """A tool that the engine runs itself starts further generations, with longer prompts."""
    return type(tools) is list and all(
        type(tool) is dict and tool.get("type", "function") in ("function", "custom")
        for tool in tools
    )


_IN_BOTH: Tests = {
    # Several sequences would share one transfer, which the first to finish releases.
    "n": _is_one,
    "best_of": _is_one,
    # The earlier turns are on one server only.
    "previous_response_id": _is_off,
    # The reply comes before anything is computed.
    "background": _is_off,
}
_IN_VLLM: Tests = {
    **_IN_BOTH,
    # Only the first prompt's cache is handed over, and the decode applies it to each.
    "prompt": _is_one_prompt,
    "use_beam_search": _is_off,
    # It may ask for the prompt's logprobs, which no cache holds.
    "echo": _is_off,
    # The prompt is cut to leave room for the answer, whose limit the prefill leg changes.
    "truncation": lambda how: how == "disabled",
    "tools": are_the_client_s,
    "sampling_params": lambda given: type(given) is dict and not _first_unproven(given),
}
_IN_SGLANG: Tests = {
    **_IN_BOTH,
    "session_params": _is_off,
    # The prompt's share of these stays on the prefill server.
    "return_hidden_states": _is_off,
    "return_routed_experts": _is_off,
    "sampling_params": lambda given: all(
        type(each) is dict and each.get("n") in (None, 1)
        for each in (given if type(given) is list else [given])
    ),
}
_VLLM_PATHS = frozenset(api.path for api in (COMPLETIONS, CHAT, RESPONSES, MESSAGES, VLLM_GENERATE))
# Its other routes drop the fields by which the two servers meet.
_SGLANG_PATHS = frozenset(api.path for api in (COMPLETIONS, CHAT, RESPONSES, SGLANG_GENERATE))


def in_vllm(fields: Fields, api: Api) -> str:
    """Any field that is not known to be harmless counts, since whole is always right."""
    return _first_unproven(fields) if api.path in _VLLM_PATHS else f"the route {api.path}"


def in_sglang(fields: Fields, api: Api) -> str:
    """Only known obstacles count, since the alternative to a split may be a refusal.

    Both servers get the same body, so an unknown field means the same to each.
    """
    if api.path not in _SGLANG_PATHS:
        return f"the route {api.path}"
    get = fields.get
    for name, passes in _IN_SGLANG.items():
        if get(name) is not None and not passes(fields[name]):
            return f'"{name}"'
    if api is RESPONSES and not are_the_client_s(get("tools") or []):
        return '"tools"'
    if get("echo") and get("logprobs") is not None:
        return '"echo" with "logprobs"'
    if get("return_logprob") and get("logprob_start_len") not in (None, -1):
        return '"logprob_start_len"'
    return ""


def _first_unproven(fields: Fields) -> str:
    for name, value in fields.items():
        if name not in _HARMLESS and value is not None:
            if name not in _IN_VLLM:
                return "a field that is not known to be harmless"
            if not _IN_VLLM[name](value):
                return f'"{name}"'
    return ""
