"""Finds the whole, settled PEFT adapters in a folder. It blocks, so scans run in a thread.

An engine reads an adapter's path again whenever it has evicted the weights. So a version is
offered only while the very files that it was made from are in place, or a snapshot of them is.
"""

import json
import os
import stat
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from time import time
from typing import BinaryIO, NamedTuple

import msgspec

from warmroute.config.adapters import MAX_ADAPTERS, NAME_RULE, is_adapter_name
from warmroute.core.adapters import Entry

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# vLLM reads these too. They have no header to check, so only the adapters file can list them.
_PICKLED_WEIGHTS = ("adapter_model.bin", "adapter_model.pt")
# A folder with a file of this name is not served, though its files stay where engines look.
RETIRED = "RETIRED"
# A guess at the longest pause of a copy that is still going on.
SETTLE_SECONDS = 1.0
SETTLING = "its files have only just changed"
MAX_CONFIG_BYTES = 1 << 20
# The limit of the safetensors format.
MAX_HEADER_BYTES = 100_000_000
# A version is told by its files' size and time, and by samples for builds that fix the time.
_SAMPLES, _SAMPLE_BYTES = 8, 4096


class Unfit(Exception):
    """Why a folder is not served."""


class _Files(NamedTuple):
    """Enough to tell that an adapter's files have changed, without reading them."""

    path: str
    # Inode, size and time of the last write, of the config and the weights.
    marks: tuple[tuple[int, int, int], ...]
    weights: str


@dataclass(frozen=True)
class Found:
    # A folder's has symlinks resolved, so that it keeps its meaning when a link is moved.
    path: str
    # Empty if the adapter's config names none.
    base_model: str
    fingerprint: str


@dataclass
class Scan:
    adapters: dict[str, Found] = field(default_factory=dict)
    # Why a folder, or its newest content, is not served.
    troubles: dict[str, str] = field(default_factory=dict)
    # Versions, with their adapters' names, whose files have changed or gone since the last scan.
    spoiled: list[tuple[str, Found]] = field(default_factory=list)
    # The adapters that are served although their files have changed, since they have a snapshot.
    outdated: set[str] = field(default_factory=set)
    # Of the adapters file's paths, by name, those that the router sees and so answers for.
    paths: dict[str, str] = field(default_factory=dict)
    # Why the folder as a whole cannot be read.
    error: str = ""


class AdapterFolder:
    def __init__(
        self,
        root: Path | None,
        settle_seconds: float = SETTLE_SECONDS,
        has_snapshot: Callable[[str], bool] = lambda fingerprint: False,
    ) -> None:
        self._root, self._settle_seconds, self._has_snapshot = root, settle_seconds, has_snapshot
        self._served: dict[str, tuple[_Files, Found]] = {}
        # Files that are not served yet: since when they have been so, and what reading them gave.
        self._new: dict[str, tuple[_Files, float, Found | str]] = {}
        # Versions that are no longer offered. One may serve on until its successor loads.
        self._earlier: deque[tuple[str, _Files, Found]] = deque(maxlen=MAX_ADAPTERS)
        self._is_first_scan = True
        # A path stays here if its files go, or the version would be served unwatched.
        self._paths: dict[str, str] = {}

    def scan(self, now: float, paths: Mapping[str, str] | None = None) -> Scan:
        """`paths` are the adapters file's, by name. They replace folders of the same name."""
        paths = paths or {}
        self._paths = {
            name: path
            for name, path in paths.items()
            if self._paths.get(name) == path or os.path.isfile(f"{path}/{_weights_at(path)}")
        }
        scan, before = Scan(paths=self._paths), self._served
        try:
            folders = self._folders()
        except OSError as error:
            scan.error = f"{self._root} cannot be read: {error.strerror}"
            folders = {name: files.path for name, (files, _) in self._served.items()}
        folders = {name: path for name, path in folders.items() if name not in paths} | self._paths
        self._served = {name: each for name, each in self._served.items() if name in folders}
        self._new = {name: each for name, each in self._new.items() if name in folders}
        for name, path in folders.items():
            if name not in paths and os.path.lexists(f"{path}/{RETIRED}"):
                self._served.pop(name, None)
                continue
            try:
                self._look_at(name, path, now)
            except Unfit as trouble:
                scan.troubles[name] = str(trouble)
                if name in self._served and not _is_intact(self._served[name][0]):
                    if self._has_snapshot(self._served[name][1].fingerprint):
                        scan.outdated.add(name)
                    else:
                        del self._served[name]
        scan.adapters = {name: found for name, (_, found) in self._served.items()}
        self._earlier += [(n, *old) for n, old in before.items() if self._served.get(n) is not old]
        for _ in range(len(self._earlier)):
            name, files, found = self._earlier.popleft()
            if _is_intact(files):
                self._earlier.append((name, files, found))
            else:
                scan.spoiled.append((name, found))
        self._is_first_scan = False
        return scan

    def _folders(self) -> dict[str, str]:
        """Real paths by name. Hidden names are for copies under way, and for linked versions."""
        if self._root is None:
            return {}
        with os.scandir(os.path.realpath(self._root)) as entries:
            shown = [each for each in entries if not each.name.startswith(".")]
        # Those in service first, so that they are not the ones to fall to the limit.
        shown.sort(key=lambda each: (each.name not in self._served, each.name))
        return {
            each.name: os.path.realpath(each.path) if each.is_symlink() else each.path
            for each in shown
            if each.name != "lost+found" and (each.is_symlink() or each.is_dir())
        }

    def _look_at(self, name: str, path: str, now: float) -> None:
        """Raises Unfit unless what the folder holds now is served."""
        if not (is_adapter_name(name) and path.isprintable()):
            raise Unfit(f"its name {NAME_RULE}")
        files = _files_at(path)
        if files.weights != WEIGHTS and name not in self._paths:
            raise Unfit(f"it has no {WEIGHTS}")
        if name in self._served and self._served[name][0] == files:
            return
        if name not in self._served and len(self._served) >= MAX_ADAPTERS + len(self._paths):
            raise Unfit(f"the folder has more than {MAX_ADAPTERS:,} adapters")
        if name not in self._new or self._new[name][0] != files:
            # What was there before the router started need not be watched for long.
            age = time() - max(mark[2] for mark in files.marks) / 1e9
            since = now - max(age, 0) if self._is_first_scan else now
            try:
                self._new[name] = files, since, _read(files)
            except Unfit as trouble:
                self._new[name] = files, since, str(trouble)
            except OSError as error:  # Not kept: mending its permissions changes no mark.
                raise Unfit(f"its files cannot be read: {error.strerror}") from None
        _, since, found = self._new[name]
        if isinstance(found, str):
            raise Unfit(found)
        if now - since < self._settle_seconds:
            raise Unfit(SETTLING)
        self._served[name] = files, found
        del self._new[name]


def base_model_at(path: str) -> str:
    """From the config in a folder that the router may not be able to see. Empty if it cannot."""
    with suppress(Unfit, OSError):
        if os.path.isfile(config := f"{path}/{CONFIG}"):
            with open(config, "rb") as file:
                return base_model_in(file.read(MAX_CONFIG_BYTES))
    return ""


def holds(entry: Entry) -> bool:
    """Whether the entry's folder has that very version at this moment."""
    with suppress(Unfit, OSError):
        files = _files_at(entry.path)
        return _read(files).fingerprint == entry.fingerprint and _is_intact(files)
    return False


def still_holds(entry: Entry) -> bool:
    """As `holds`, but it reads the files only if their sizes or times are new to it."""
    with suppress(Unfit, OSError):
        return _read_once(_files_at(entry.path)).fingerprint == entry.fingerprint
    return False


@lru_cache(maxsize=MAX_ADAPTERS)
def _read_once(files: _Files) -> Found:
    return _read(files)


def _weights_at(path: str) -> str:
    """The file that vLLM would read."""
    names = (WEIGHTS, *_PICKLED_WEIGHTS)
    return next((name for name in names if os.path.exists(f"{path}/{name}")), WEIGHTS)


def _files_at(path: str) -> _Files:
    marks, weights = [], _weights_at(path)
    for name in (CONFIG, weights):
        try:
            found = os.stat(f"{path}/{name}")
        except FileNotFoundError:
            raise Unfit(f"it has no {name}") from None
        except OSError as error:
            raise Unfit(f"{name} cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(found.st_mode):
            raise Unfit(f"{name} is not a file")
        marks.append((found.st_ino, found.st_size, found.st_mtime_ns))
    return _Files(path, tuple(marks), weights)


def _is_intact(files: _Files) -> bool:
    with suppress(Unfit):
        return _files_at(files.path) == files
    return False


def _read(files: _Files) -> Found:
    """Raises Unfit or OSError. The fingerprint has no inode, so that replicas agree on it."""
    with open(f"{files.path}/{CONFIG}", "rb") as file:
        text = file.read(MAX_CONFIG_BYTES)
    base_model = base_model_in(text)
    _, size, written_at = files.marks[1]
    digest = sha256(repr((files.path, text, size, written_at)).encode())
    with open(f"{files.path}/{files.weights}", "rb") as file:
        if files.weights == WEIGHTS:
            _check_whole(file, size)
        for part in range(1, _SAMPLES + 1):
            file.seek(max(0, size * part // _SAMPLES - _SAMPLE_BYTES))
            digest.update(file.read(_SAMPLE_BYTES))
    return Found(files.path, base_model, digest.hexdigest())


def base_model_in(config: bytes) -> str:
    try:
        fields = json.loads(config)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Unfit(f"{CONFIG} is not a whole JSON object")
    if str(fields.get("peft_type", "LORA")).upper() != "LORA":
        raise Unfit(f"{CONFIG} has a peft_type other than LORA")
    name = fields.get("base_model_name_or_path")
    return name if isinstance(name, str) and name.isprintable() else ""


class _Tensor(msgspec.Struct):
    # The entry for metadata has none.
    data_offsets: tuple[int, int] = (0, 0)


def _check_whole(file: BinaryIO, size: int) -> None:
    """The file is a length, a JSON header of that length, and the data that the header places."""
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise Unfit(f"{WEIGHTS} is not a safetensors file")
    if size < 8 + length:
        raise Unfit(f"{WEIGHTS} is incomplete: it ends within its header")
    try:
        header = msgspec.json.decode(file.read(length), type=dict[str, _Tensor | None])
    except (ValueError, RecursionError):
        raise Unfit(f"{WEIGHTS} is not a safetensors file") from None
    data_bytes = max((each.data_offsets[1] for each in header.values() if each), default=0)
    if not data_bytes:
        raise Unfit(f"{WEIGHTS} holds no weights")
    if size != (whole := 8 + length + data_bytes):
        raise Unfit(f"{WEIGHTS} has {size:,} bytes, but its header says {whole:,}")
