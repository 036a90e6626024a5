"""Named engines, fitted to measured GPU timings by benchmarks/profiles.py, which writes them."""

from functools import cache
from importlib.resources import files

from warmroute.sim import spec_file
from warmroute.sim.spec import EngineSpec


def names() -> list[str]:
    found = (file.name for file in files(__name__).iterdir())
    return sorted(name.removesuffix(".json") for name in found if name.endswith(".json"))


@cache
def load(name: str) -> EngineSpec:
    return spec_file.loads(files(__name__).joinpath(f"{name}.json").read_text(), name)
