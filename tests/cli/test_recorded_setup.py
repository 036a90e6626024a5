import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests import processes
from warmroute.sim import recorded
from warmroute.sim.spec import EngineSpec
from warmroute.workload import traces

pytestmark = pytest.mark.usefixtures("forked_commands")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_recording_keeps_the_targets_the_fleet_and_the_speeds(workers, tmp_path):
    path = tmp_path / "traffic.jsonl"
    flags = ("--record", path, "--workers", workers, "--ttft-target-ms", 900)
    with (
        processes.fleet(2, "--cache-tokens", 65536, "--adapter-slots", 3) as fleet,
        processes.router(fleet.urls, *flags, "--tpot-target-ms", 80) as router,
    ):

        def ask(number):
            # Long enough to be timed, even if every prefill overlaps another.
            body = {"model": "base", "prompt": f"{number} " * 300, "max_tokens": 16, "stream": True}
            processes.fetch(router.url + "/v1/completions", body)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(ask, range(40)))
        router.process.send_signal(signal.SIGINT)
        assert router.process.wait(20) == 0
    setup = traces.setup(path.read_text())
    assert len(traces.parse(path.read_text())) == 40
    assert (setup.ttft_target_ms, setup.tpot_target_ms) == (900, 80)
    assert (setup.servers, setup.prefill_servers, setup.cache_tokens) == (2, 0, 65536)
    assert setup.samples > 0 and setup.step_seconds > 0
    simulated = recorded.engine(replace(setup, samples=recorded.LEAST_SAMPLES), EngineSpec())
    assert simulated.decode_seconds == setup.sequence_seconds > 0
