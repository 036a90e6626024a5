"""A mock server's LoRA adapters, which it loads, evicts and loses as vLLM does."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from warmroute.core import Refusal

# vLLM's default for --max-lora-rank.
MAX_RANK = 16
# Of the weights, this much decides what an adapter writes.
_READ_BYTES = 1 << 20


class EngineDied(Exception):
    """An evicted adapter's files could not be read again, which vLLM does not survive."""


class Adapters:
    def __init__(self, at_start: Iterable[str], memory_slots: int) -> None:
        """Adapters in `at_start` have no files. `memory_slots` is vLLM's --max-cpu-loras."""
        self._at_start, self._memory_slots = tuple(at_start), memory_slots
        self.loads = 0
        self.restart()

    def restart(self) -> None:
        self.roots = {name: f"adapters/{name}" for name in self._at_start}
        self._from_files: set[str] = set()
        # A checksum of each one's weights, the least recently used first.
        self._in_memory: dict[str, int] = {}

    def load(self, name: object, path: object, base_model: str) -> None:
        """Raises Refusal."""
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise Refusal(400, "InvalidUserInput", "Give both lora_name and lora_path.")
        if name == base_model:
            raise Refusal(400, "InvalidUserInput", f"'{name}' is the name of the base model.")
        if name in self.roots:
            raise Refusal(400, "InvalidUserInput", f"The adapter '{name}' has already been loaded.")
        self._keep(name, _read(path))
        self.roots[name] = path
        self._from_files.add(name)
        self.loads += 1

    def unload(self, name: object) -> None:
        """Raises Refusal."""
        if not isinstance(name, str) or self.roots.pop(name, None) is None:
            raise Refusal(404, "NotFoundError", f"The adapter '{name}' cannot be found.")
        self._from_files.discard(name)

    def use(self, name: str) -> str:
        """What the adapter's answers depend on. Raises EngineDied."""
        if name not in self._from_files:
            return name
        try:
            weights = self._in_memory[name] if name in self._in_memory else _read(self.roots[name])
        except Refusal:
            raise EngineDied from None
        self._keep(name, weights)
        return f"{weights:08x}"

    def _keep(self, name: str, weights: int) -> None:
        self._in_memory.pop(name, None)
        self._in_memory[name] = weights
        if len(self._in_memory) > self._memory_slots:
            del self._in_memory[next(iter(self._in_memory))]


def _read(path: str) -> int:
    try:
        config = json.loads((Path(path) / "adapter_config.json").read_bytes())
        with (Path(path) / "adapter_model.safetensors").open("rb") as file:
            weights = file.read(_READ_BYTES)
        if (rank := int(config["r"])) > MAX_RANK:
            raise ValueError(f"LoRA rank {rank} is greater than max_lora_rank {MAX_RANK}.")
    except FileNotFoundError:
        raise Refusal(404, "NotFoundError", f"No adapter found for {path}") from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Refusal(500, "InternalServerError", str(error)) from None
    return zlib.crc32(weights)
