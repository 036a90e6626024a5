"""Metrics with many label sets, kept so that counting, copying and printing are all cheap.

All the numbers of one label set, its *series*, lie in one array. A request adds to a few cells, a
scrape copies the array whole, and one format string prints a histogram. prometheus-client takes a
lock for each observation and makes an object for each line, which 2,000 models cannot afford.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client.metrics_core import HistogramMetricFamily, Metric

from warmroute.core.api.shares import Shares

# The value of a label past its cap.
OTHER = "other"
# Buckets for work that the router does in one go.
STEP_SECONDS = (0.00002, 0.00005, 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.1)

# Stands for the labels in a format string. They go in last, since they may hold a "%".
_LABELS = "\0"


class Row(NamedTuple):
    """A copy of a series, which can be sent to another worker."""

    labels: bytes
    cells: bytes
    # The counts of `Tally` families, by the family's name and the value of its own label.
    tallies: Mapping[tuple[str, str], int]


class Series:
    __slots__ = ("cells", "labels", "tallies")

    def __init__(self, layout: "Layout", labels: Mapping[str, str]) -> None:
        self.labels = label_text(labels)
        self.cells = array("d", [0]) * layout.size
        self.tallies: dict[tuple[str, str], int] = {}

    def copy(self) -> Row:
        return Row(self.labels, self.cells.tobytes(), self.tallies.copy())


class Layout:
    """The families that a kind of series has. Declare them all before making a series."""

    def __init__(self) -> None:
        self.families: list[Family] = []
        self.size = 0

    @property
    def name(self) -> str:
        """Stands for the layout between workers."""
        return self.families[0].name


class Table:
    """The series of one layout, by their labels' values, with a cap on their number."""

    def __init__(self, layout: Layout, labels: Sequence[str], most: int, kept: int) -> None:
        """Past `most` series, new ones keep only their last `kept` labels, which are bounded."""
        self._layout, self._labels, self._kept = layout, labels, kept
        self._shares = Shares(most)
        self._series: dict[tuple[str, ...], Series] = {}

    def of(self, key: tuple[str, ...], team: str = "") -> Series:
        """A new series counts toward the share of `team`."""
        if series := self._series.get(key):
            return series
        if not self._shares.take(team):
            key = (OTHER,) * (len(key) - self._kept) + key[-self._kept :]
        if key not in self._series:
            self._series[key] = Series(self._layout, dict(zip(self._labels, key, strict=True)))
        return self._series[key]

    def rows(self) -> list[Row]:
        return [series.copy() for series in self._series.values()]


class Family:
    def __init__(self, layout: Layout, name: str, kind: str, meaning: str, size: int) -> None:
        self.name = name
        self.head = f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n".encode()
        self._first, self._last = layout.size, layout.size + size - 1
        layout.size += size
        layout.families.append(self)

    def lines(self, row: Row, labels: bytes) -> bytes:
        raise NotImplementedError


class Number(Family):
    def __init__(
        self, layout: Layout, name: str, kind: Literal["counter", "gauge"], meaning: str
    ) -> None:
        super().__init__(layout, name, kind, meaning, 1)

    def add(self, series: Series, amount: float) -> None:
        series.cells[self._first] += amount

    def lines(self, row: Row, labels: bytes) -> bytes:
        value = memoryview(row.cells).cast("d")[self._first]
        return b"%b{%b} %r\n" % (self.name.encode(), labels, value)


class Tally(Family):
    """A counter with one more label, which has few values."""

    def __init__(self, layout: Layout, name: str, label: str, meaning: str) -> None:
        super().__init__(layout, name, "counter", meaning, 0)
        self._label = label

    def add(self, series: Series, value: str) -> None:
        key = (self.name, value)
        series.tallies[key] = series.tallies.get(key, 0) + 1

    def lines(self, row: Row, labels: bytes) -> bytes:
        return b"".join(
            b"%b{%b,%b} %d.0\n" % (name.encode(), label_text({self._label: value}), labels, count)
            for (name, value), count in row.tallies.items()
            if name == self.name
        )


class Split(Family):
    """A counter with one more label, whose values all appear together so that each has a rate."""

    def __init__(
        self, layout: Layout, name: str, label: str, values: Sequence[str], meaning: str
    ) -> None:
        super().__init__(layout, name, "counter", meaning, len(values))
        self._cells = {value: self._first + place for place, value in enumerate(values)}
        lines = (f'{name}{{{label}="{value}",{_LABELS}}} %d.0\n' for value in values)
        self._format = "".join(lines).encode()

    def add(self, series: Series, value: str) -> None:
        series.cells[self._cells[value]] += 1

    def lines(self, row: Row, labels: bytes) -> bytes:
        """None until it has a count."""
        counts = tuple(memoryview(row.cells).cast("d")[self._first : self._last + 1])
        return (self._format % counts).replace(_LABELS.encode(), labels) if any(counts) else b""


class Histogram(Family):
    """Its cells are a count for each bucket, not yet cumulative, and then the sum."""

    def __init__(self, layout: Layout, name: str, bounds: Sequence[float], meaning: str) -> None:
        super().__init__(layout, name, "histogram", meaning, len(bounds) + 2)
        self._bounds = tuple(map(float, bounds))
        lines = [f'{name}_bucket{{le="{le}",{_LABELS}}} %d.0\n' for le in (*self._bounds, "+Inf")]
        lines += [f"{name}_count{{{_LABELS}}} %d.0\n", f"{name}_sum{{{_LABELS}}} %r\n"]
        self._format = "".join(lines).encode()

    def add(self, series: Series, value: float) -> None:
        cells = series.cells
        cells[self._first + bisect_left(self._bounds, value)] += 1
        cells[self._last] += value

    def lines(self, row: Row, labels: bytes) -> bytes:
        """None until it has a value."""
        cells = memoryview(row.cells).cast("d")
        counts = list(accumulate(cells[self._first : self._last]))
        if not counts[-1]:
            return b""
        text = self._format % (*counts, counts[-1], cells[self._last])
        return text.replace(_LABELS.encode(), labels)


class Timings:
    """A histogram without labels."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._total += seconds

    def family(self, name: str, meaning: str) -> Metric:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, meaning, buckets, self._total)


def label_text(labels: Mapping[str, str]) -> bytes:
    pairs = (f'{name}="{_escaped(value)}"' for name, value in labels.items())
    return ",".join(pairs).encode("utf-8", "replace")


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


# Printing this many series of one histogram takes about 2 ms.
ROWS_PER_PIECE = 200


def pieces(layout: Layout, rows: Mapping[bytes, Sequence[Row]]) -> Iterable[bytes]:
    """Prometheus text, a bounded amount of work at a time. Keys are text to add to the labels."""
    for family in layout.families:
        yield family.head
        for more, group in rows.items():
            for start in range(0, len(group), ROWS_PER_PIECE):
                some = group[start : start + ROWS_PER_PIECE]
                yield b"".join([family.lines(row, row.labels + more) for row in some])
