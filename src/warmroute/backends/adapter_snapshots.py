"""Copies of adapters' files that never change, for servers to load. It blocks, so use a thread.

An engine reads an adapter's path again whenever it has evicted the weights, and PEFT saves in
place. The copies lie in the adapters folder, which the servers see already. Workers, replicas and
other fleets share them without conferring: each renews those it needs, and removes the stale.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from warmroute.backends.adapter_folder import WEIGHTS, holds
from warmroute.core.adapters import Entry

FOLDER = ".warmroute-snapshots"
# One that no router has renewed for ten rounds is removed.
RENEW_SECONDS, STALE_SECONDS = 60.0, 600.0
# All that engines read. A trainer's checkpoint also has optimiser state, which is larger.
_SUFFIXES = (".json", ".safetensors")


class Changed(Exception):
    """The folder no longer holds the version."""


def is_snapshot(path: object) -> bool:
    return isinstance(path, str) and f"/{FOLDER}/" in path


def missing(snapshots: Iterable[str]) -> set[str]:
    return {path for path in snapshots if not os.path.exists(f"{path}/{WEIGHTS}")}


class Snapshots:
    def __init__(self, adapters_dir: Path) -> None:
        self._adapters_dir = adapters_dir

    def has(self, fingerprint: str) -> bool:
        return os.path.exists(self._folder() / fingerprint / WEIGHTS)

    def take(self, entry: Entry) -> str:
        """The path of the version's snapshot, made if need be. Raises Changed or OSError."""
        snapshot = self._folder() / entry.fingerprint
        if self.has(entry.fingerprint):
            _renew(snapshot)
            return str(snapshot)
        if not os.path.exists(f"{entry.path}/{WEIGHTS}") and holds(entry):
            raise OSError(errno.ENOTSUP, f"it takes only {WEIGHTS}")
        snapshot.parent.mkdir(exist_ok=True)
        draft = snapshot.with_name(f".{secrets.token_hex(8)}")
        try:
            _copy(entry, draft)
            try:
                draft.rename(snapshot)
            except OSError:
                if not self.has(entry.fingerprint):  # If it has, another router was quicker.
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return str(snapshot)

    def renew(self, fingerprints: set[str], remove_stale: bool) -> None:
        folder = self._folder()
        with suppress(OSError):  # There are none, or they are not ours to change.
            os.utime(folder)
            now = folder.stat().st_mtime  # By the file server's clock, as the others are.
            for snapshot in folder.iterdir():
                if snapshot.name in fingerprints:
                    _renew(snapshot)
                elif remove_stale and now - snapshot.lstat().st_mtime > STALE_SECONDS:
                    shutil.rmtree(snapshot, ignore_errors=True)

    def _folder(self) -> Path:
        return self._adapters_dir.resolve() / FOLDER


def _copy(entry: Entry, draft: Path) -> None:
    source = Path(entry.path)
    try:
        draft.mkdir(source.stat().st_mode | 0o700)
        for file in source.iterdir():
            if file.suffix in _SUFFIXES and file.is_file():
                shutil.copy(file, draft)
    finally:
        # Checked last: a save that began during the copy has changed the fingerprint by now.
        if not holds(entry):
            raise Changed


def _renew(snapshot: Path) -> None:
    with suppress(OSError):
        os.utime(snapshot)
