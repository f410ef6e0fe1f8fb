import pytest

from repros.suite import catalog
from repros.suite.execution.machine import Machine
from repros.suite.execution.placement import GIB, Placement, place, worker_count
from repros.suite.runner.side_by_side import workers_for


@pytest.mark.parametrize(
    ("ranks", "gpus", "slot", "placement"),
    [
        (0, 0, 3, Placement(None, ("cpu",))),
        (2, 0, 3, Placement("gloo", ("cpu", "cpu"))),
        (0, 4, 6, Placement(None, ("cuda:2",))),
        (1, 1, 5, Placement("nccl", ("cuda:0",))),
        (2, 1, 0, Placement("gloo", ("cuda:0", "cuda:0"))),
        (2, 2, 1, Placement("nccl", ("cuda:1", "cuda:0"))),
        (2, 4, 3, Placement("nccl", ("cuda:3", "cuda:0"))),
        (3, 2, 0, Placement("gloo", ("cuda:0", "cuda:1", "cuda:0"))),
    ],
)
def test_placement(ranks, gpus, slot, placement):
    assert place(ranks, gpus, slot) == placement


@pytest.mark.parametrize(
    ("cores", "host", "gpus", "workers"),
    [
        (2, 24, [], 2),
        (64, 8, [], 4),
        (64, 512, [80], 4),
        (64, 512, [80] * 8, 32),
        (64, 512, [80, 7], 4),
        (64, 16, [80], 3),
        (8, 64, [1], 1),
    ],
)
def test_worker_count(cores, host, gpus, workers):
    assert worker_count(cores, host * GIB, [free * GIB for free in gpus]) == workers


@pytest.mark.parametrize(("gpus", "workers"), [(1, 1), (2, 1), (3, 1), (4, 2), (8, 4)])
def test_no_two_workers_meet_on_an_exclusive_gpu(gpus, workers):
    assert worker_count(64, 512 * GIB, [80 * GIB] * gpus, exclusive=True) == workers
    taken = [device for slot in range(workers) for device in place(min(2, gpus), gpus, slot, exclusive=True).devices]
    assert len(set(taken)) == len(taken)


def test_there_are_never_more_workers_than_trials():
    trials, machine = catalog.select(["uniformer-dpe:out-of-place"]), Machine({}, "3.11.7", "cpu")
    assert [workers_for(machine, trials, asked) for asked in (1, 2, 9)] == [1, 2, 2]
