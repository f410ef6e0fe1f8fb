"""All that can be checked about CUDA without a GPU."""

import contextlib
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from repros import catalog
from repros.catalog import declaration
from repros.execution.placement import GIB, Placement, place, worker_count
from repros.harness import FP16, FULL
from repros.harness.run import Run
from repros.judging.evidence import Raised
from repros.judging.verdict import is_raised_by
from repros.messages import IN_PLACE
from repros.suite import Suite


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


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            "poseguider-batchnorm",
            f"{IN_PLACE} [torch.cuda.FloatTensor [128]] is at version 3; expected version 2 instead",
        ),
        (
            "uniformer-dpe",
            f"{IN_PLACE}: [torch.cuda.HalfTensor [4, 768, 8, 14, 14]], which is output 0 of AsStridedBackward0, "
            "is at version 1; expected version 0 instead",
        ),
        ("flux2-checkpoint", "Trying to backward through the graph a second time (or directly access saved tensors"),
    ],
)
def test_a_reports_cuda_message_fits_its_own_case_only(case, message):
    setup, raised = replace(FULL, size="reported"), Raised(("RuntimeError",), message, "")
    fitting = {
        found.case.name
        for found in catalog.built_in()
        for fails in found.case.variant("reported").fails
        if fails.covers(setup, "cuda") and is_raised_by(fails.signature, raised, setup)
    }
    assert fitting == {case}


def replace_tensors(model, convert, recurse=True):
    """Stands in for Module._apply, which cannot convert fake parameters in place."""
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(convert(p.detach()), p.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, convert(buffer))
    return model


class ReachedBackward(Exception):
    pass


class FakeCudaRun(Run):
    """Runs as far as the first backward, which fake tensors cannot do."""

    def prepare(self, model, **_):
        return model.to(self.device)

    @contextlib.contextmanager
    def autocast(self, enabled=True, **_):
        torch.set_autocast_enabled("cuda", enabled)  # torch.autocast turns itself off where there is no GPU
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()

    def backward(self, loss, **_):
        raise ReachedBackward(loss)


def fake_forward(selector, size="small"):
    """The loss, and each saved tensor that was written to afterwards."""
    found, name = catalog.find(selector)
    train, saved = declaration.imported(found.source).variant(name).train, []
    hooks = saved_tensors_hooks(lambda tensor: saved.append((tensor, tensor._version)), lambda _: None)
    converting = mock.patch.object(torch.nn.Module, "_apply", replace_tensors)
    with FakeTensorMode(), hooks, converting, pytest.raises(ReachedBackward) as reached:
        train(FakeCudaRun(replace(FP16, scaler=False, size=size), torch.device("cuda:0"), [0]))
    return reached.value.args[0], [tensor for tensor, version in saved if tensor._version != version]


needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


@needs_cuda_build
@pytest.mark.parametrize(
    "selector",
    [
        f"{found.case.name}:{variant.name}"
        for found in catalog.built_in()
        for variant in found.case.variants
        if variant.role != "control" and not variant.needs
    ],
)
def test_the_forward_runs_on_fake_cuda_tensors(selector):
    loss, _ = fake_forward(selector)
    assert (loss.device.type, loss.dtype, loss.shape) == ("cuda", torch.float32, ())


@needs_cuda_build
def test_cudas_autocast_does_not_hide_the_dpe_fault():
    (spoiled,) = fake_forward("uniformer-dpe:reported", "reported")[1]
    assert (spoiled.dtype, spoiled.shape) == (torch.float16, (4, 768, 8, 14, 14))
    for variant in ("fp32-tokens", "clone", "out-of-place"):
        assert fake_forward(f"uniformer-dpe:{variant}")[1] == []


SPY = """\
import os, torch

def spy(name, original):
    def spied(*args, **kwargs):
        with open(os.environ["TOUCHED"], "a") as log:
            print("worker" if os.getpid() == first else "fork", name, file=log)
        return original(*args, **kwargs)
    return spied

first = os.getpid()
for owner, name in [(torch._C, "_cuda_getDeviceCount"), (torch._C, "_cuda_init"), (torch.cuda, "is_available")]:
    if hasattr(owner, name):
        setattr(owner, name, spy(name, getattr(owner, name)))
"""


def test_nothing_touches_cuda_before_a_fork(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    log = tmp_path / "touched"
    with Suite(variables={**os.environ, "PYTHONPATH": str(tmp_path), "TOUCHED": str(log)}) as suite:
        suite._machine = replace(suite.machine, device="cuda", free_gpu_memory=[GIB])  # as if the probe had found one
        for selector in ("flux2-checkpoint:diffusers", "uniformer-dpe:native-scaler", "poseguider-batchnorm:resnet"):
            suite.run(catalog.select([selector])[0], explain=True)
    assert {line.split()[0] for line in log.read_text().splitlines()} == {"fork"}


def test_asking_for_a_missing_gpu_fails_at_once(cli):
    cli.variables["CUDA_VISIBLE_DEVICES"] = ""
    for command in (["run"], ["matrix", "--torch", "latest"], ["bisect", "uniformer-dpe"]):
        done = cli(*command, "--device", "cuda")
        assert (done.returncode, done.stdout) == (3, "")
        assert "--device cuda, but" in done.stderr
