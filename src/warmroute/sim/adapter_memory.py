"""Where a simulated server keeps adapters' weights: in GPU slots, in host memory or on disk."""

from collections.abc import Collection

from warmroute.sim.spec import EngineSpec


class AdapterMemory:
    """As in vLLM, each tier drops its least recently used, and every move stalls the engine."""

    def __init__(self, spec: EngineSpec) -> None:
        # Copies into a slot, and reads from disk.
        self.loads = self.reads = 0
        self._spec = spec
        # Both are least recently used first.
        self._slots: dict[str, None] = {}
        self._host: dict[str, None] = {}

    def use(self, name: str, at_work: Collection[str]) -> float:
        """A request starts. Gives the seconds of stall. `at_work` includes `name`."""
        if name in self._slots:
            return 0.0
        on_disk = self._spec.host_adapters and name not in self._host
        return (self._read(name, at_work) if on_disk else 0.0) + self._take_slot(name, at_work)

    def register(self, name: str, at_work: Collection[str]) -> float:
        """A load at run time. It always reads the files, and it takes a slot too."""
        self._slots.pop(name, None)
        seconds = self._read(name, at_work)
        if len(at_work) >= self._spec.adapter_slots and name not in at_work:
            # It pushes out one that is at work, which the next step brings back in its place.
            self.loads += 2
            return seconds + 2 * self._spec.adapter_load_seconds
        return seconds + self._take_slot(name, at_work)

    def rest(self, name: str) -> None:
        """Its last request has ended."""
        for tier in (self._slots, self._host):
            if name in tier:
                tier[name] = tier.pop(name)

    def _read(self, name: str, at_work: Collection[str]) -> float:
        self._host.pop(name, None)
        if 0 < self._spec.host_adapters <= len(self._host):
            oldest = next((other for other in self._host if other not in at_work), None)
            if oldest is not None:
                del self._host[oldest]
                self._slots.pop(oldest, None)
        self._host[name] = None
        self.reads += 1
        return self._spec.adapter_read_seconds

    def _take_slot(self, name: str, at_work: Collection[str]) -> float:
        if len(self._slots) >= self._spec.adapter_slots:
            del self._slots[next(other for other in self._slots if other not in at_work)]
        self._slots[name] = None
        self.loads += 1
        return self._spec.adapter_load_seconds
