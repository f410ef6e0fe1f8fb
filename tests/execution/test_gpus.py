"""The code that runs only where there is a GPU, on pretended ones."""

import contextlib
import fcntl
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from repros.base.cuda_driver import Gpu, visible_gpus
from repros.base.errors import NoAnswer
from repros.base.messages import READY_TWICE, machine_trouble
from repros.suite import catalog
from repros.suite.export import script
from repros.suite.runner import Suite
from repros.suite.runner.side_by_side import run_side_by_side, workers_for
from tests.execution.untidy import look, run_kept, trial
from tests.host.variables import with_python_path

HOST = Path(__file__).parent.parent / "host"


@pytest.fixture
def pretended(driver, tmp_path):
    """The variables of a process that sees that many GPUs."""

    def make(gpus, **more):
        variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        variables |= {"LD_PRELOAD": driver, "STAND_IN_GPUS": str(gpus), "PRETEND_FOLDER": str(tmp_path), **more}
        return with_python_path(variables, HOST / "pretend_cuda")

    return make


@pytest.fixture
def on_gpus(pretended):
    with contextlib.ExitStack() as stack:
        yield lambda gpus, **more: stack.enter_context(Suite(variables=pretended(gpus, **more)))


@pytest.fixture
def calls(tmp_path):
    """The log since it was last read, as lists of words."""

    def read():
        lines = (tmp_path / "calls").read_text().splitlines()
        (tmp_path / "calls").write_text("")
        return [line.split() for line in lines]

    return read


def those(what, calls):
    return sorted(" ".join(words[2:]) for words in calls if words[1] == what)


def test_the_driver_is_asked_anew_each_time(driver, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_PRELOAD", driver)
    assert visible_gpus() == [Gpu("Stand-in", 12080, exclusive=False)]
    monkeypatch.setenv("STAND_IN_EXCLUSIVE", "1")
    assert visible_gpus() == [Gpu("Stand-in", 12080, exclusive=True)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert visible_gpus() == []


@pytest.mark.slow
def test_a_shared_gpu(on_gpus, calls, tmp_path, subtests):
    suite = on_gpus(1)
    with subtests.test("a full card is no answer"):
        (tmp_path / "full").touch()
        with pytest.raises(NoAnswer, match="the GPU ran out of memory"):
            _ = suite.machine
    (tmp_path / "full").unlink()

    with subtests.test("CUDA counts the GPUs, and not NVML"):
        assert str(suite.machine).startswith("cuda (1 x Stand-in), nccl (gloo when ranks share a GPU)")
    everything = calls()

    with subtests.test("contexts and groups are kept"):
        trials = catalog.select(["ddp-ready-twice"])
        results = [result for _, result in run_side_by_side(suite, trials, workers=1)]
        assert [(result.outcome, result.processes) for result in results] == [(r.expected, "kept") for r in results]
        everything += (recent := calls())
        assert those("context", recent) == ["0", "0"]
        assert those("group", recent) == ["gloo 2 0", "gloo 2 1", "nccl 1 0"]

    with subtests.test("nothing touches CUDA before a fork"):
        for selector in ("flux2-checkpoint:diffusers", "uniformer-dpe:native-scaler", "poseguider-batchnorm:resnet"):
            result = suite.run(catalog.select([selector])[0], explain=True)
            assert result.outcome != "skipped", result.detail
            assert (result.outcome, result.processes) == (result.expected, "kept"), result.account()
        everything += calls()
        assert {words[0] for words in everything} == {"rank"}

    for change in ("gpu-error", "gpu-memory"):
        with subtests.test(f"{change} gets the ranks replaced"):
            process = look(suite)[0]
            run_kept(suite, change)
            assert look(suite)[0] != process

    with subtests.test("a card that fills later is no answer, and no surprise"):
        (tmp_path / "full").touch()
        result = suite.run(trial("sound"))
        assert (result.unanswered, result.surprise) == (True, False)
        assert "the GPU ran out of memory" in result.detail


@pytest.mark.slow
def test_exclusive_gpus(on_gpus, calls, tmp_path, subtests):
    suite = on_gpus(4, STAND_IN_EXCLUSIVE="1")
    with subtests.test("workers share none of them"):
        assert suite.machine.exclusive
        calls()
        results = [result for _, result in run_side_by_side(suite, catalog.select(["inplace-activation"]), workers=2)]
        assert [result.status for result in results] == [result.expected for result in results]
        assert {result.backend for result in results} == {"nccl", ""}
        recent = calls()
        assert those("context", recent) == ["0", "1", "2", "3"]
        assert {words[0] for words in recent} == {"rank"}

    suite._machine = replace(suite.machine, free_gpu_memory=suite.machine.free_gpu_memory[:1])  # from here on, one
    trials = catalog.select(["ddp-ready-twice"])
    with subtests.test("one takes one process, and what needs two is skipped"):
        results = [result for _, result in run_side_by_side(suite, trials, workers_for(suite.machine, trials, 4))]
        assert [result.status for result in results] == [result.expected for result in results]
        skipped = [result for result in results if result.outcome == "skipped"]
        assert {result.setup.ranks for result in skipped} == {2}
        assert "needs 2 GPUs, because one in exclusive-process mode" in skipped[0].detail

    with subtests.test("kept ranks make way for fresh ones"):
        assert suite.run(trial("sound"), processes="fresh").outcome == "clean"

    with subtests.test("another job's hold on it is no answer"), (tmp_path / "gpu0").open("w") as gpu:
        fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
        result = suite.run(trial("sound"), processes="kept")
        assert (result.unanswered, result.surprise, result.leak) == (True, False, "")
        assert "exclusive-process mode, and another process holds it" in result.detail


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "variables"), [(2, {}), (8, {}), (8, {"LOCAL_RANK": "0"})])
def test_each_of_eight_workers_binds_its_group_to_its_own_gpus(gpus, variables, on_gpus, calls):
    suite, trials = on_gpus(gpus, **variables), catalog.select(["ddp-ready-twice:reported"])
    assert {trial.setup.ranks for trial in trials} == {1, 2}
    suite.preload(trials)
    for slot in range(8):
        calls()
        with suite.fork(slot) as worker:
            for result in map(worker.run, trials):
                assert (result.outcome, result.backend, result.leak) == ("reproduced", "nccl", ""), result.account()
        assert set(those("context", calls())) == {str(slot % gpus), str((slot + 1) % gpus)}


@pytest.mark.slow
def test_the_fix_that_needs_a_gpu_is_verified(on_gpus):
    suite = on_gpus(2)
    for each in catalog.select(["poseguider-batchnorm:sync-batchnorm"]):
        result = suite.run(each, explain=True)
        assert result.outcome == "clean", result.account()
        assert {finding["case"] for finding in result.findings} <= {"batchnorm-stats-twice"}


@pytest.mark.slow
@pytest.mark.parametrize("slices", [{"STAND_IN_MIG": "1"}, {"CUDA_VISIBLE_DEVICES": "MIG-1,MIG-2"}], ids=str)
def test_mig_slices_get_gloo_and_no_cuda_before_a_fork(slices, on_gpus, calls):
    suite = on_gpus(2, **slices)
    assert str(suite.machine).startswith("cuda (2 x Stand-in MIG 1g.10gb), gloo, ")
    for each in catalog.select(["ddp-ready-twice:reported"]):
        result = suite.run(each, explain=True)
        assert (result.outcome, result.backend, result.leak) == ("reproduced", "gloo", ""), result.account()
    sharded = suite.run(catalog.select(["step-before-backward:fsdp"])[0])
    assert (sharded.outcome, sharded.detail.partition(",")[0]) == ("skipped", "needs 2 whole GPUs")
    assert {words[0] for words in calls()} == {"rank"}


@pytest.mark.slow
@pytest.mark.parametrize(("variables", "backend"), [({"LOCAL_RANK": "0"}, "nccl"), ({"STAND_IN_MIG": "1"}, "gloo")])
def test_an_exported_script_keeps_the_same_rules(variables, backend, pretended, calls, cli):
    trial = next(each for each in catalog.select(["ddp-ready-twice:reported"]) if each.setup.ranks == 2)
    command = [sys.executable, cli.write("repro.py", script(trial))]
    done = subprocess.run(command, env=pretended(2, **variables), capture_output=True, text=True, timeout=300)
    assert READY_TWICE in done.stderr
    assert those("group", calls()) == [f"{backend} 2 0", f"{backend} 2 1"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "ran out of memory"),
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", "ran out of memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "ran out of memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "ran out of memory"),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'", "ran out of memory"),
        ("ncclUnhandledCudaError\nLast error:\nFailed to CUDA calloc async 24 bytes", "ran out of memory"),
        ("CUDA error: all CUDA-capable devices are busy or unavailable", "exclusive-process"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive-process"),
        ("CUDA error: device-side assert triggered", None),
        ("DefaultCPUAllocator: not enough memory", None),
    ],
)
def test_trouble_with_the_card_is_told_from_a_fault_in_the_code(message, cause):
    assert cause in machine_trouble(message) if cause else machine_trouble(message) is None


def test_a_reference_that_runs_out_of_memory_is_no_answer(cpu_suite):
    assert cpu_suite.run(trial("no-memory-for-the-reference")).unanswered
