"""Watched files that are cut short or broken. The watcher's looks take no time here."""

import asyncio
from hashlib import sha256

import pytest

from tests.harness import until
from warmroute.backends import watched_file
from warmroute.backends.watched_file import WatchedFiles
from warmroute.config import ConfigError, cuts, key_edits
from warmroute.config.loader import preset_text
from warmroute.config.settings import Settings
from warmroute.front import keys as keys_module
from warmroute.front.keys import Keys

SEARCH, OLD, BATCH, LAST = (f"sk-{n}-0123456789abcdef" for n in ("search", "old", "batch", "last"))
KEYS = f"{SEARCH}\n{OLD}\n{BATCH}\n{LAST}\n"
TEAMS = f"""\
version: 1
teams:
- name: search
  keys:
  - {SEARCH}
  - {OLD}
  models: [base]
- name: batch
  keys: [sha256:{sha256(BATCH.encode()).hexdigest()}]
  priority: -1
- name: last
  keys: [{LAST}]
  maxOpenRequests: 32
"""
ENDPOINTS = "endpoints:\n" + "".join(f"- address: gpu-{n}\n  port: 8000\n" for n in range(3))
FILES = {"api_key_file": KEYS, "teams_file": TEAMS}
EVERYONE = {SEARCH, OLD, BATCH, LAST}
LONG = 25  # Looks, which is past the doubt.


class Watched:
    def __init__(self, path, monkeypatch):
        self.path, self.keys, self._looks = path, None, 0
        self.files = WatchedFiles()
        read = watched_file.read_text

        def counted(*args):
            self._looks += 1
            return read(*args)

        async def at_once(function, *args, **more):
            return function(*args, **more)

        monkeypatch.setattr(watched_file, "read_text", counted)
        monkeypatch.setattr(asyncio, "to_thread", at_once)
        monkeypatch.setattr(keys_module, "WATCH_SECONDS", 0)

    def start(self, setting, text):
        self.path.write_text(text)
        self.keys = Keys(Settings(**{setting: self.path}))
        self.keys.start(self.files)

    async def write(self, text, looks=6, rename=False):
        """Six looks are 3 s in a router."""
        target = self.path.with_name("draft") if rename else self.path
        target.write_text(text)
        target.rename(self.path)
        enough = self._looks + looks
        while self._looks < enough:
            await asyncio.sleep(0)

    def team(self, key):
        return self.keys.team_of(key.encode())

    def admitted(self):
        return {key[:n] for key in EVERYONE for n in range(len(key) + 1) if self.team(key[:n])}


@pytest.fixture
async def file(tmp_path, monkeypatch):
    watched = Watched(tmp_path / "watched", monkeypatch)
    yield watched
    if watched.keys:
        watched.keys.stop()


@pytest.mark.parametrize("setting", FILES)
@pytest.mark.parametrize("final_break", ["\n", ""])
async def test_a_cut_at_any_byte_grants_nothing_and_locks_nobody_out(file, setting, final_break):
    file.start(setting, text := FILES[setting].rstrip() + final_break)
    before = {key: file.team(key) for key in EVERYONE}
    for size in range(len(text)):
        await file.write(text[:size])
        assert file.admitted() == EVERYONE, size
        assert {key: file.team(key) for key in EVERYONE} == before, size


@pytest.mark.parametrize("setting", FILES)
async def test_nor_does_a_cut_of_an_edited_file(file, setting):
    file.start(setting, FILES[setting])
    before = {key: file.team(key) for key in EVERYONE}
    more = f"{SEARCH}\nsk-new\n" if setting == "api_key_file" else f"{SEARCH}\n  - sk-new\n"
    edited = FILES[setting].replace(f"{SEARCH}\n", more)
    for size in range(len(edited)):
        await file.write(edited[:size])
        assert file.admitted() == EVERYONE, size
        assert {key: file.team(key) for key in EVERYONE} == before, size
    await file.write(edited, looks=2)
    assert file.team("sk-new")


@pytest.mark.parametrize("setting", FILES)
async def test_a_cut_in_mid_line_never_applies(file, setting):
    file.start(setting, FILES[setting])
    await file.write(FILES[setting].partition(OLD)[0] + OLD[:-2], LONG)
    assert file.admitted() == EVERYONE and file.path in file.files.refused


async def test_the_last_team_loses_a_limit_only_in_a_file_that_marks_its_end(file):
    file.start("teams_file", TEAMS)
    await file.write(shorter := TEAMS.removesuffix("  maxOpenRequests: 32\n"), LONG)
    assert file.team(LAST).max_open_requests == 32
    assert '"..."' in file.files.refused[file.path][1]
    await file.write(shorter + "...\n", looks=2)
    assert not file.team(LAST).max_open_requests and file.path not in file.files.refused


async def test_a_file_that_marked_its_end_is_cut_without_the_mark(file):
    file.start("teams_file", TEAMS + "...\n")
    await file.write(TEAMS + "- name: new\n  keys: [sk-new]\n", LONG)
    assert not file.team("sk-new")


@pytest.mark.parametrize(("looks", "rename"), [(LONG, False), (2, True)])
async def test_deleting_the_last_key_applies_later_or_by_a_rename(file, looks, rename):
    file.start("api_key_file", KEYS)
    await file.write(KEYS.replace(f"{LAST}\n", ""), looks, rename)
    assert file.admitted() == EVERYONE - {LAST} and file.path not in file.files.refused


@pytest.mark.parametrize("setting", FILES)
async def test_a_file_without_a_final_line_break_is_edited_as_any_other(file, setting):
    file.start(setting, text := FILES[setting].rstrip())
    await file.write(text.replace(OLD, "sk-new"), looks=2)
    assert file.team("sk-new") and not file.team(OLD)


@pytest.mark.parametrize(("setting", "text"), FILES.items(), ids=FILES)
async def test_a_router_does_not_start_on_the_stump_of_a_key(file, setting, text):
    with pytest.raises(ConfigError, match="add a line break") as caught:
        file.start(setting, text.partition(OLD)[0] + "sk-")
    assert "sk-" not in str(caught.value)


BROKEN = {
    "deleted": ("teams_file", TEAMS.replace(f"  - {OLD}\n", "  - [\n"), OLD),
    "commented out": ("teams_file", TEAMS.replace(f"  - {OLD}\n", f"\t# - {OLD}\n x"), OLD),
    "a hash": ("teams_file", TEAMS.replace(sha256(BATCH.encode()).hexdigest() + "]", ""), BATCH),
    "a plain key": ("api_key_file", KEYS.replace(OLD, "clé"), OLD),
}


@pytest.mark.parametrize(("setting", "text", "removed"), BROKEN.values(), ids=BROKEN)
async def test_a_key_stops_working_though_its_removal_broke_the_file(file, setting, text, removed):
    file.start(setting, FILES[setting])
    await file.write(text, looks=2)
    assert file.admitted() == EVERYONE - {removed} and file.path in file.files.refused
    await file.write("")
    assert file.admitted() == EVERYONE - {removed}
    await file.write(FILES[setting])
    assert file.admitted() == EVERYONE


async def test_a_text_that_is_no_teams_file_at_all_revokes_nothing(file):
    file.start("teams_file", TEAMS)
    await file.write("<p>Bad gateway</p>\n" * 20, LONG)
    assert file.admitted() == EVERYONE


async def test_the_last_teams_key_stops_working_once_the_broken_file_has_lasted(file):
    file.start("teams_file", TEAMS)
    await file.write(TEAMS.partition("- name: last")[0].replace("models", "modls"), LONG)
    assert file.admitted() == EVERYONE - {LAST}


@pytest.mark.parametrize("text", [ENDPOINTS, preset_text("llm-d")], ids=["endpoints", "config"])
def test_no_cut_of_another_watched_file_looks_whole(text):
    for size in range(len(text.rstrip())):
        assert cuts.judge(text, text[:size]).ending is not cuts.Ending.WHOLE, size


async def test_a_cut_endpoints_file_keeps_its_servers_and_shows_in_the_metrics(lab, tmp_path):
    servers = await lab.vllm(2)
    entries = [f"- address: 127.0.0.1\n  port: {server.port}\n" for server in servers]
    (path := tmp_path / "endpoints.yaml").write_text(text := "endpoints:\n" + "".join(entries))
    router = await lab.router(endpoints_file=path)
    path.write_text(text[:-2])
    await until(lambda: path in router.runtime.files.refused)
    assert {each.url for each in router.endpoints} == {server.url for server in servers}
    page = (await router.get("/metrics", admin=True)).body
    assert b'warmroute_file_refused{file="endpoints"} 1' in page


def test_a_router_does_not_start_on_any_cut_of_a_teams_file():
    text = TEAMS.replace("version: 1", "version: 2") + "..."
    assert key_edits.read_teams(text, "teams.yaml").listed[-1].max_open_requests == 32
    for size in range(len(text)):
        with pytest.raises(ConfigError):
            key_edits.read_teams(text[:size], "teams.yaml")


def test_a_key_file_that_is_cut_at_a_line_s_end_only_has_fewer_keys():
    lines, whole = KEYS.splitlines(True), key_edits.read_keys(KEYS, "keys")
    for count in range(len(lines)):
        assert key_edits.read_keys("".join(lines[:count]), "keys") < whole


@pytest.mark.parametrize("end", ["", "...\n"])
async def test_a_teams_file_of_version_1_opens_with_a_warning_if_a_cut_would_not_show(
    file, caplog, end
):
    file.start("teams_file", TEAMS + end)
    assert file.admitted() == EVERYONE and ("version: 2" in caplog.text) == (not end)


@pytest.mark.parametrize("setting", FILES)
async def test_a_key_stops_working_though_its_removal_spoiled_the_encoding(file, setting):
    file.start(setting, FILES[setting])
    file.path.write_text(FILES[setting].replace(OLD, "clé"), "latin-1")
    await until(lambda: file.path in file.files.refused)
    assert file.admitted() == EVERYONE - {OLD}
    await file.write(FILES[setting])
    assert file.admitted() == EVERYONE
