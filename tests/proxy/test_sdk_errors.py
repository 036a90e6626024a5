"""The router's own errors, as the SDKs read them."""

import json

import pytest

from tests.harness import PROMPT, post
from warmroute.core import Refusal
from warmroute.wire import apis, errors


@pytest.mark.parametrize(
    ("status", "anthropic", "openai"),
    [
        (400, "invalid_request_error", "invalid_request_error"),
        (401, "authentication_error", "invalid_request_error"),
        (403, "permission_error", "invalid_request_error"),
        (404, "not_found_error", "invalid_request_error"),
        (429, "rate_limit_error", "rate_limit_error"),
        (502, "api_error", "server_error"),
    ],
)
def test_each_api_has_its_own_error_types(status, anthropic, openai):
    for api, kind in ((apis.MESSAGES, anthropic), (apis.RESPONSES, openai), (apis.CHAT, openai)):
        assert json.loads(errors.body(Refusal(status, "a", "b"), api))["error"]["type"] == kind


def test_a_conflict_is_not_to_be_sent_again():
    assert errors.headers(Refusal(409, "id_in_use", "")) == {"x-should-retry": "false"}


@pytest.mark.parametrize("front", ["router", "picker"])
async def test_answers_and_early_refusals_name_their_request_for_both_sdks(lab, front):
    router = await getattr(lab, front)(await lab.scripted())
    for body, status in ((PROMPT, 200), (b"{", 400)):
        got = await router.raw(post(body, path=b"/v1/messages"))
        assert (got.status, got.headers["request-id"]) == (status, got.headers["x-request-id"])
