import os

import pytest

from repros.suite import catalog
from repros.suite.execution.machine import GIB, Machine, Placement
from repros.suite.runner.side_by_side import workers_for


def with_gpus(free, **more):
    return Machine({}, "3.11.7", "cuda" if free else "cpu", "", [each * GIB for each in free], **more)


@pytest.fixture
def host(monkeypatch):
    def pretend(cores, memory):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        monkeypatch.setattr("repros.suite.execution.machine._host_memory", lambda: memory * GIB)

    return pretend


@pytest.mark.parametrize(
    ("ranks", "gpus", "slot", "placement"),
    [
        (0, 0, 3, Placement("", ("cpu",))),
        (2, 0, 3, Placement("gloo", ("cpu", "cpu"))),
        (0, 4, 6, Placement("", ("cuda:2",))),
        (1, 1, 5, Placement("nccl", ("cuda:0",))),
        (2, 1, 0, Placement("gloo", ("cuda:0", "cuda:0"))),
        (2, 2, 1, Placement("nccl", ("cuda:1", "cuda:0"))),
        (2, 4, 3, Placement("nccl", ("cuda:3", "cuda:0"))),
        (3, 2, 0, Placement("gloo", ("cuda:0", "cuda:1", "cuda:0"))),
    ],
)
def test_placement(ranks, gpus, slot, placement):
    assert with_gpus([80] * gpus, whole_gpus=gpus).place(ranks, slot) == placement


def test_mig_slices_get_gloo():
    assert with_gpus([10, 10], whole_gpus=0).place(2) == Placement("gloo", ("cuda:0", "cuda:1"))


@pytest.mark.parametrize(
    ("cores", "memory", "gpus", "workers"),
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
def test_worker_count(cores, memory, gpus, workers, host):
    host(cores, memory)
    assert with_gpus(gpus).room_for_workers() == workers


@pytest.mark.parametrize(("gpus", "workers"), [(1, 1), (2, 1), (3, 1), (4, 2), (8, 4)])
def test_no_two_workers_meet_on_an_exclusive_gpu(gpus, workers, host):
    host(64, 512)
    machine = with_gpus([80] * gpus, exclusive=True)
    assert machine.room_for_workers() == workers
    taken = [device for slot in range(workers) for device in machine.place(min(2, gpus), slot).devices]
    assert len(set(taken)) == len(taken)


def test_there_are_never_more_workers_than_trials():
    trials, machine = catalog.select(["uniformer-dpe:out-of-place"]), Machine({}, "3.11.7", "cpu")
    assert [workers_for(machine, trials, asked) for asked in (1, 2, 9)] == [1, 2, 2]
