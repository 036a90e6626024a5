from pathlib import Path

import pytest
from aiohttp.test_utils import make_mocked_request

from warmroute.config.settings import Settings
from warmroute.observe.admin.server import _check_metrics_access

TEAMS = {"teams_file": Path("teams.yaml")}
# Nothing listens here: these are only settings.
CASES = {
    "teams on loopback": (TEAMS, 200),
    "no teams": ({"metrics_host": ""}, 200),
    "teams on every address": (TEAMS | {"metrics_host": ""}, 403),
    "with a token": (TEAMS | {"metrics_host": "", "metrics_token": "secret"}, 401),
    "opened on purpose": (TEAMS | {"metrics_host": "", "metrics_token": "none"}, 200),
}


@pytest.mark.parametrize(("settings", "status"), CASES.values(), ids=CASES)
def test_a_stranger_reads_teams_metrics_only_if_they_were_opened(settings, status):
    refusal = _check_metrics_access(make_mocked_request("GET", "/metrics"), Settings(**settings))
    assert (200 if refusal is None else refusal.status) == status
