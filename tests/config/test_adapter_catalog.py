"""The two sources of the adapter catalog: a folder, and a file."""

import os
import shutil
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.adapter_files import CONFIG, WEIGHTS, link, weights, write
from warmroute.backends.adapter_folder import AdapterFolder
from warmroute.backends.adapter_snapshots import FOLDER, Changed, Snapshots
from warmroute.config import ConfigError
from warmroute.config.adapters import from_text
from warmroute.core.adapters import Entry


def scanner(root):
    """Each scan is two seconds after the last. The first has been made."""
    folder, times = AdapterFolder(root), count(0, 2)
    folder.scan(next(times))
    return lambda: folder.scan(next(times))


def test_a_folder_is_served_once_it_has_stopped_changing(tmp_path):
    scan = scanner(tmp_path)
    for fill in (1, 2, 3):
        write(tmp_path / "sql", fill, base_model_name_or_path="org/base")
        os.utime(tmp_path / "sql" / WEIGHTS, (fill, fill))
        assert scan().troubles == {"sql": "its files have only just changed"}
    found = scan().adapters["sql"]
    assert (found.path, found.base_model) == (str(tmp_path / "sql"), "org/base")


def test_old_folders_are_served_at_the_start_and_replicas_agree_on_their_version(tmp_path):
    for file in write(tmp_path / "sql").iterdir():
        os.utime(file, (1e9, 1e9))
    one, two = (AdapterFolder(tmp_path).scan(now).adapters for now in (0, 500))
    assert one == two
    assert list(one) == ["sql"]


def test_weights_that_are_cut_anywhere_are_not_served(tmp_path):
    whole = weights()
    for size in range(len(whole)):
        (write(tmp_path / f"cut-{size}") / WEIGHTS).write_bytes(whole[:size])
    scan = scanner(tmp_path)()
    assert not scan.adapters
    assert len(scan.troubles) == len(whole)
    assert f"its header says {len(whole)}" in scan.troubles[f"cut-{len(whole) - 1}"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([CONFIG, WEIGHTS]), st.integers(0, 120), st.binary(min_size=1, max_size=9))
def test_a_damaged_file_never_ends_the_scan(tmp_path_factory, name, at, junk):
    root = tmp_path_factory.mktemp("root")
    write(root / "sound")
    file = write(root / "damaged") / name
    file.write_bytes(file.read_bytes()[:at] + junk + file.read_bytes()[at + 1 :])
    scan = scanner(root)()
    assert "sound" in scan.adapters
    assert ("damaged" in scan.adapters) != ("damaged" in scan.troubles)


UNFIT = {
    "no config": (lambda f: (f / CONFIG).unlink(), "it has no adapter_config.json"),
    "no weights": (lambda f: (f / WEIGHTS).unlink(), "it has no adapter_model.safetensors"),
    "half a config": (lambda f: (f / CONFIG).write_text('{"r":'), "not a whole JSON object"),
    "not LoRA": (lambda f: write(f, peft_type="IA3"), "peft_type other than LORA"),
    "an LFS pointer": (lambda f: (f / WEIGHTS).write_text("version 1\n"), "not a safetensors"),
    "a colon": (lambda f: f.rename(f.with_name("a:b")), "no space, colon or comma"),
}


@pytest.mark.parametrize(("spoil", "said"), UNFIT.values(), ids=UNFIT)
def test_an_unfit_folder_says_why(tmp_path, spoil, said):
    spoil(write(tmp_path / "sql"))
    scan = scanner(tmp_path)()
    assert not scan.adapters
    assert said in "".join(scan.troubles.values())


def test_files_overwritten_in_place_are_withdrawn_at_once_and_return_as_a_new_version(tmp_path):
    write(tmp_path / "sql")
    scan = scanner(tmp_path)
    old = scan().adapters["sql"]
    os.utime(write(tmp_path / "sql", 2) / WEIGHTS, (5, 5))
    assert not scan().adapters
    assert scan().adapters["sql"].fingerprint != old.fingerprint


def test_builds_with_a_fixed_time_still_differ_in_version(tmp_path):
    def version(fill):
        os.utime(write(tmp_path / "sql", fill) / WEIGHTS, (0, 0))
        return scanner(tmp_path)().adapters["sql"].fingerprint

    assert version(1) == version(1) != version(2)


def test_a_moved_link_leaves_the_old_version_served_until_the_new_one_is_whole(tmp_path):
    one, two = (write(tmp_path / ".versions" / name) for name in "12")
    link(tmp_path / "sql", one)
    scan = scanner(tmp_path)
    assert {name: each.path for name, each in scan().adapters.items()} == {"sql": str(one)}
    (two / WEIGHTS).write_bytes(weights()[:-1])
    link(tmp_path / "sql", two)
    assert [scan().adapters["sql"].path for _ in range(2)] == [str(one)] * 2
    write(two)
    assert [scan().adapters["sql"].path for _ in range(2)] == [str(one), str(two)]


REMOVALS = {
    "deleted": shutil.rmtree,
    "marked": lambda folder: (folder / "RETIRED").touch(),
    "weights deleted": lambda folder: (folder / WEIGHTS).unlink(),
    "the whole folder lost": lambda folder: shutil.rmtree(folder.parent),
}


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_a_removed_adapter_goes_at_the_next_scan(tmp_path, remove):
    folder = write(tmp_path / "root" / "sql")
    scan = scanner(folder.parent)
    assert scan().adapters
    remove(folder)
    assert not scan().adapters


def entry_of(folder):
    found = scanner(folder.parent)().adapters[folder.name]
    return Entry(folder.name, found.path, None, found.fingerprint)


def test_a_snapshot_has_what_engines_read_and_outlives_a_save(tmp_path):
    (write(tmp_path / "sql") / "optimizer.pt").touch()
    snapshots, entry = Snapshots(tmp_path), entry_of(tmp_path / "sql")
    path = snapshots.take(entry)
    write(tmp_path / "sql", 2)
    assert snapshots.take(entry) == path
    assert sorted(os.listdir(path)) == [CONFIG, WEIGHTS]
    assert (tmp_path / path / WEIGHTS).read_bytes() == weights(1)


def test_no_snapshot_is_kept_of_files_that_changed_during_the_copy(tmp_path, monkeypatch):
    entry, copy = entry_of(write(tmp_path / "sql")), shutil.copy
    monkeypatch.setattr(shutil, "copy", lambda *paths: (copy(*paths), write(tmp_path / "sql", 2)))
    with pytest.raises(Changed):
        Snapshots(tmp_path).take(entry)
    assert not os.listdir(tmp_path / FOLDER)


def test_only_snapshots_that_no_router_has_renewed_are_removed(tmp_path):
    snapshots = Snapshots(tmp_path)
    ours, theirs, _ = entries = [entry_of(write(tmp_path / name)) for name in "abc"]
    for entry in entries:
        os.utime(snapshots.take(entry), (0, 0))
    Snapshots(tmp_path).renew({theirs.fingerprint}, remove_stale=False)
    snapshots.renew({ours.fingerprint}, remove_stale=True)
    assert set(os.listdir(tmp_path / FOLDER)) == {ours.fingerprint, theirs.fingerprint}


HEAD = "version: 1\nadapters:\n"
BAD_FILES = {
    "": "f.yaml:1: is empty",
    "adapters: []": '"version" is missing',
    "version: 2\nadapters: []": "f.yaml:1: version",
    HEAD + "- {name: a}": 'f.yaml:3: adapters[0]: "path" is missing',
    HEAD + "- {name: a, path: a}": "adapters[0].path: should be an absolute path",
    HEAD + "- {name: 'a:b', path: /a}": "no space, colon or comma",
    HEAD + "- {name: a, path: /a, minCopys: 2}": 'Did you mean "minCopies"',
    HEAD + "- {name: a, path: /a}\n- {name: a, path: /b}": "f.yaml:4: adapters[1].name: another",
}


@pytest.mark.parametrize(("text", "said"), BAD_FILES.items())
def test_a_bad_file_names_the_place_and_the_cause(text, said):
    with pytest.raises(ConfigError) as raised:
        from_text(text, "f.yaml")
    assert said in str(raised.value)
