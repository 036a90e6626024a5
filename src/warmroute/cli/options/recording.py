"""What a recording tells the simulator's commands, beyond its requests."""

from pathlib import Path

import click

from warmroute.cli.common import show_warnings
from warmroute.cli.options import agent_inputs, inputs
from warmroute.report.recorded import ENGINE_NAME
from warmroute.sim import recorded
from warmroute.sim.spec import EngineSpec
from warmroute.workload import catalog, reader, traces
from warmroute.workload.rows import TraceError
from warmroute.workload.setup import Setup


def take_defaults(ctx: click.Context, _: click.Parameter, workload: str) -> str:
    """The callback of --workload. It makes a recording's figures the defaults of other flags."""
    if setup := _setup(workload):
        figures = {
            "ttft_target_ms": setup.ttft_target_ms,
            "tpot_target_ms": setup.tpot_target_ms,
            "servers": setup.servers,
            "prefill": setup.prefill_servers,
        }
        ctx.default_map = {name: figure for name, figure in figures.items() if figure}
        if setup.models > 1:
            show_warnings([f"the recording has {setup.models} base models, simulated as one"])
    return workload


def engine(workload: str, default: EngineSpec) -> EngineSpec:
    if not (setup := _setup(workload)):
        return default
    if not recorded.has_speeds(setup):
        show_warnings(
            [
                f"the recording has {setup.samples} timings, and speeds need"
                f" {recorded.LEAST_SAMPLES}. An 8B model on an H100 stands in; see --engine"
            ]
        )
    return recorded.engine(setup, default)


def engine_name(workload: str) -> str:
    setup = _setup(workload)
    return ENGINE_NAME if setup and recorded.has_speeds(setup) else "8B on H100"


def _setup(workload: str) -> Setup | None:
    # A pipe can be read only once, and that is for its requests.
    if workload in catalog.BUILT_IN or not Path(workload).is_file():
        return None
    if agent_inputs.names_agents(workload):
        return None
    try:
        with reader.opened(Path(workload)) as text:
            return traces.setup(text)
    except TraceError as error:
        raise inputs.failure(workload, error) from None
