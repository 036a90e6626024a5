"""Which adapters are in one server's GPU slots, by what the router has sent there."""


class Placement:
    __slots__ = ("active", "loaded")

    def __init__(self) -> None:
        # Requests in flight for each adapter.
        self.active: dict[str, int] = {}
        # Adapters likely to be in GPU memory, least recently used first.
        self.loaded: dict[str, None] = {}

    def waits(self, adapter: str, slots: int) -> bool:
        """Whether it is among the active ones that came too late to get a slot."""
        return 0 < slots < len(self.active) and adapter in list(self.active)[slots:]
