"""Each prefix's share of recent requests, in bounded memory."""

WINDOW = 500


class Popularity:
    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._seen = 0

    def count(self, key: int) -> None:
        self._counts[key] = self._counts.get(key, 0) + 1
        self._seen += 1
        if self._seen == WINDOW:
            self._older, self._counts, self._seen = self._counts, {}, 0

    def share(self, key: int) -> float:
        """Low until a window has passed, so that the first few requests are no craze."""
        return (self._counts.get(key, 0) + self._older.get(key, 0)) / (WINDOW + self._seen)
