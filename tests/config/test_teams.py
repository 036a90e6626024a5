from hashlib import sha256

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from warmroute.cli import main
from warmroute.config import ConfigError
from warmroute.config.teams import digest, from_text, keys_from_text
from warmroute.core.api.team import Team

KEY = "sk-Zq7Zq7Zq7"
HASH = sha256(b"hashed").hexdigest()
FILE = f"""version: 1
teams:
- name: search
  keys: [{KEY}, "SHA256:{HASH.upper()}"]
  priority: 10
  models: [base, sql]
  ttftTargetMs: 500
  tpotTargetMs: 50
  tokensPerMinute: 600k
  maxOpenRequests: 8
- {{name: batch, keys: [other]}}
"""


def one(fields):
    return f"version: 1\nteams:\n- {{{fields}}}\n"


def test_only_a_name_and_keys_are_required_and_a_key_may_be_a_hash():
    search = Team("search", 10, frozenset({"base", "sql"}), 0.5, 0.05, 600_000, 8)
    wanted = {KEY: search, "hashed": search, "other": Team("batch")}
    assert from_text(FILE, "f").by_key == {digest(k.encode()): v for k, v in wanted.items()}


def test_a_list_whose_last_line_was_deleted_means_none():
    found = from_text("version: 1\nteams:\n- name: a\n  keys:\n  models:\n", "f")
    assert (found.by_key, found.listed[0].models) == ({}, frozenset())


@pytest.mark.parametrize(
    "name", ["maxOpenRequests", "TOKENSPERMINUTE", "priority", "ttftTargetMs", "tpotTargetMs"]
)
@pytest.mark.parametrize("value", ["", " null", " ~"])
def test_a_limit_with_no_value_is_refused_and_not_lifted(name, value):
    with pytest.raises(ConfigError, match=rf"(?i)^f:5: teams\[0\]\.{name}: has no value"):
        from_text(f"version: 1\nteams:\n- name: a\n  keys: [b]\n  {name}:{value}\n", "f")


def test_a_name_is_the_same_however_its_accents_are_encoded():
    assert from_text(one("name: e\u0301quipe, keys: [b]"), "f").listed[0].name == "\xe9quipe"


BAD = {
    "empty": ("# nothing\n", "f:1: is empty"),
    "no version": ("teams: []", '"version" is missing'),
    "no keys": (one("name: a"), 'f:3: teams[0]: "keys" is missing'),
    "key in two teams": (FILE.replace("other", KEY), "f:11: teams[1].keys[0]: is also a key of"),
    "hash of another team's key": (FILE.replace("other", "hashed"), "also a key of the team"),
    "name twice": (FILE.replace("batch", "search"), "f:11: teams[1].name: an earlier team"),
    "key without a list": (one(f"name: a, keys: {KEY}"), "keys: should be a valid list"),
    "key as a field": (one(f"name: a, keys: [b], {KEY}"), "teams[0]: has an unknown field"),
    "key as an alias": (one(f"name: a, keys: [*{KEY}]"), "f:3: is not valid YAML"),
    "key as a tag": (one(f"name: a, keys: [!{KEY} b]"), "f:3: is not valid YAML"),
    "number as a key": (one("name: a, keys: [0123]"), "Put it in quotes"),
    "empty key": (one("name: a, keys: ['']"), "should be one or more"),
    "short hash": (one(f"name: a, keys: ['sha256:{KEY}']"), "64 hexadecimal digits"),
    "hash of nothing": (one(f"name: a, keys: ['sha256:{sha256().hexdigest()}']"), "empty key"),
    "typo": (one("name: a, keys: [b], model: [c]"), 'Did you mean "models"?'),
    "rate of 0": (one("name: a, keys: [b], tokensPerMinute: 0"), "above 0"),
    "rate with a dot": (one("name: a, keys: [b], tokensPerMinute: 600.000"), "whole number"),
    "name with a quote": (one("name: 'a\"b', keys: [b]"), "letters and digits"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_a_problem_is_named_and_no_key_is(text, message):
    with pytest.raises(ConfigError) as caught:
        from_text(text, "f")
    assert message in str(caught.value) and "Zq7" not in str(caught.value)


@given(st.integers(0, len(FILE)), st.integers(0, 12), st.text("[]{}:,*&!'\" \n-#?|%@", max_size=3))
def test_no_slip_of_the_hand_puts_a_key_in_a_message(at, removed, added):
    try:
        from_text(FILE[:at] + added + FILE[at + removed :], "f")
    except ConfigError as error:
        assert "Zq7" not in str(error)


def test_a_file_of_plain_keys_names_its_bad_line():
    assert keys_from_text(" one\r\n\r\ntwo", "f") == {b"one", b"two"}
    with pytest.raises(ConfigError, match=r"^f:2: a key must be one line of ASCII text$"):
        keys_from_text("one\ntwö", "f")


def test_check_reads_a_teams_file(tmp_path):
    (path := tmp_path / "teams.yaml").write_text(FILE)
    result = CliRunner().invoke(main, ["check", str(path)])
    assert result.exit_code == 0 and KEY not in result.output
    assert "search (keys: 2; priority: 10; models: base, sql; tokens a minute: 600,000" in (
        result.output
    )
    path.write_text(FILE.replace("other", KEY))
    for command in (["check"], ["serve", "--endpoints=http://127.0.0.1:1", "--teams-file"]):
        result = CliRunner().invoke(main, [*command, str(path)])
        assert result.exit_code == 2 and "only one team" in result.output


@pytest.mark.parametrize(
    ("written", "shared"), [("true", ["x", "y"]), ("[x]", ["x"]), ("false", []), ("null", [])]
)
def test_a_team_shares_the_cache_of_all_models_or_of_some(written, shared):
    (team,) = from_text(one(f"name: a, keys: [b], shareCache: {written}"), "f").listed
    assert [model for model in "xy" if team.shares_cache_of(model)] == shared


def test_a_word_is_not_taken_for_consent_to_share():
    with pytest.raises(ConfigError, match="shareCache: should be true, false or a list"):
        from_text(one("name: a, keys: [b], shareCache: never"), "f")
