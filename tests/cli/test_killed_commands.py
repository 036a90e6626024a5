import psutil
import pytest

from tests import processes

pytestmark = pytest.mark.usefixtures("forked_commands")


def lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_workers_end_with_it(*words):
    with processes.running([*processes.WARMROUTE, *map(str, words)]) as program:
        parent = psutil.Process(program.process.pid)
        program.wait_until(lambda: len(parent.children()) >= 2)
        workers = parent.children()
        parent.kill()
        psutil.wait_procs(workers, timeout=5)
        left = [worker for worker in workers if lives(worker)]
        for worker in left:
            worker.kill()
        assert not left


@pytest.mark.parametrize("command", [("compare",), ("plan", "--rate", 200)], ids=str)
def test_a_killed_simulation_leaves_no_workers(command):
    assert_workers_end_with_it(*command, "--workload", "chat", "--jobs", 2)


def test_a_killed_bench_sends_no_more_load(tmp_path):
    with processes.fleet(1) as fleet:
        load = ("--rate", 10, "--duration", "60s", "--workers", 2, "--out", tmp_path)
        assert_workers_end_with_it("bench", fleet.urls[0], *load)
