"""An id gives back what went into it, to its own team and to no other."""

from random import Random

import pytest

from warmroute.core import Request
from warmroute.wire import stored_ids
from warmroute.wire.stored_ids import StoredId

SERVER = "0123456789ab"
TURN = Request(team="a", chain=b"a chain", chain_version=b"v1")
MODELS = ["", "sql", "meta/Llama 3:sql", "é" * 128]


def changed(name, rng):
    at = rng.randrange(len(name))
    return name[:at] + rng.choice(["", "A", "_", "=", "é", "AA"]) + name[at + 1 :]


@pytest.mark.parametrize("model", MODELS)
def test_a_response_s_id_is_read_only_by_its_team_and_only_as_it_was_given(model):
    rng = Random(1)
    name = stored_ids.for_response(TURN, rng.randbytes(8), SERVER, model)
    assert stored_ids.is_safe(name)
    assert stored_ids.read_response(name, "a") == (name, SERVER, model, b"a chain", b"v1")
    assert not any(stored_ids.read_response(name, team) for team in ("b", "", "a\0"))
    others = {changed(name, rng) for _ in range(300)} - {name}
    assert not any(stored_ids.read_response(other, "a") for other in others)


@pytest.mark.parametrize("model", MODELS)
def test_a_video_s_id_is_read_only_with_its_secret_and_only_as_it_was_given(model):
    rng, video = Random(1), StoredId("v" * 200, SERVER, model)
    name = stored_ids.for_video(video, b"a")
    assert stored_ids.is_safe(name)
    assert stored_ids.read_video(name, [b"b", b"a"]) == video
    assert stored_ids.read_video(name, [b"b", b""]) is None
    others = {changed(name, rng) for _ in range(300)} - {name}
    assert not any(stored_ids.read_video(other, [b"a"]) for other in others)


@pytest.mark.parametrize("inside", ["../../sleep", "a?b", "a\r\nb", ""])
def test_a_made_up_video_id_cannot_lead_to_another_path(inside):
    assert stored_ids.read_video(stored_ids.for_video(StoredId(inside), b"a"), [b"a"]) is None


def test_a_plain_id_fits_the_64_characters_that_openai_allows():
    assert len(stored_ids.for_response(TURN, bytes(8), SERVER, "")) <= 64


def test_ids_that_this_release_gave_out_can_still_be_read():
    response = "resp_w1YSBjaGFpbnYxAAECAwQFBgcwMTIzNDU2Nzg5YWIgc3FskF_2BEpsRrzqWLtz"
    video = "video_w1AzgOR6lZFGQJqAXLGFywQtNqhvmpHzVO2ruixK6i"
    assert stored_ids.read_response(response, "a") == (response, SERVER, "sql", b"a chain", b"v1")
    assert stored_ids.read_video(video, [b"a"]) == StoredId("v", SERVER, "sql")
