"""Fused Adam walks a parameter and its state as flat memory, so they must have the same strides.
`load_state_dict` keeps the strides that the state was saved with. Resume in channels-last from a contiguous
run, and CUDA's kernel refuses. The CPU's checks nothing, and gives each weight the state of another.

The report met the refusal through a gradient's strides. Resuming is another way to it.
"""

from functools import partial

import torch
from torch import nn

from repros.harness import PLAIN, Case, Fails, Package, Raises, WrongValues, control, failure, fix
from repros.harness.run import Run


def one_step(run: Run, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in run.steps(1):
        for images in run.batches(4, 8, 16, 16):
            run.backward(model(images).square().mean())
        run.step(optimizer)


def train(run: Run, channels_last: bool = True, restride: bool = False, fused: bool = True) -> None:
    model = run.prepare(nn.Conv2d(8, 8, 3))
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    one_step(run, model, optimizer)
    saved = run.save(optimizer)

    run.restart()
    model = run.prepare(nn.Conv2d(8, 8, 3))
    if channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    run.load(saved, optimizer)  # FAULT: the state keeps its old strides
    if restride:
        for parameter, state in optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.empty_like(parameter).copy_(state[name])
    one_step(run, model, optimizer)


def reference(run: Run, misreads: bool = False) -> None:
    """Never interrupted. If it `misreads`, its second step takes the state's memory for channels-last."""
    convolution = nn.Conv2d(8, 8, 3)
    optimizer = torch.optim.Adam(run.prepare(convolution).parameters())
    one_step(run, convolution, optimizer)
    state = optimizer.state[convolution.weight]
    stored = dict(state)
    if misreads:
        state |= {name: stored[name].view(8, 3, 3, 8).permute(0, 3, 1, 2) for name in ("exp_avg", "exp_avg_sq")}
    one_step(run, convolution, optimizer)
    state |= stored


FUSED = [Package("torch", since="2.4")]  # on the CPU too
REFUSED = Raises("RuntimeError", "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")

CASE = Case(
    "fused-adam-layout",
    "Fused Adam refuses resumed state after a change to channels-last",
    report="https://github.com/pytorch/pytorch/issues/106951",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "A run is saved after one step, and resumed in channels-last.",
            train,
            [PLAIN],
            [
                Fails(REFUSED, where={"device": "cuda"}, step=1, seen_on="2.11.0"),
                Fails(
                    WrongValues(partial(reference, misreads=True)), where={"device": "cpu"}, step=1, seen_on="2.16.0"
                ),
            ],
            needs=FUSED,
            candidate=True,
        ),
        fix(
            "restride",
            "Copy the loaded state into each parameter's layout. Training is unchanged.",
            partial(train, restride=True),
            [PLAIN],
            needs=FUSED,
            candidate=True,
        ),
        control(
            "same-layout",
            "Resuming as such is fine.",
            partial(train, channels_last=False),
            [PLAIN],
            needs=FUSED,
            candidate=True,
        ),
        control(
            "not-fused",
            "The other kernels follow strides.",
            partial(train, fused=False),
            [PLAIN],
            needs=FUSED,
            candidate=True,
        ),
    ],
)
