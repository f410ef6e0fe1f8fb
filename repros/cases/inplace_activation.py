"""An activation such as ReLU or sigmoid saves its output, and `+=` then adds the skip connection into it.

Autograd's version check catches that. Saved-tensor hooks turn the check off, and both non-reentrant
checkpointing and offloading are built on them: there backward reads the sum as if it were the activation.
"""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from repros.harness import (
    FULL,
    FULL_REENTRANT,
    NON_REENTRANT,
    PLAIN,
    Case,
    Fails,
    Overwritten,
    WrongValues,
    control,
    failure,
    fix,
)
from repros.harness.run import Run


def in_place(hidden: Tensor, skip: Tensor) -> Tensor:
    branch = torch.relu(hidden)  # SAVED: its output
    branch += skip  # FAULT: overwrites it
    return branch


def out_of_place(hidden: Tensor, skip: Tensor) -> Tensor:
    return torch.relu(hidden) + skip


def saves_input(hidden: Tensor, skip: Tensor) -> Tensor:
    branch = hidden.clamp(min=0)
    branch += skip
    return branch


def masked(hidden: Tensor, skip: Tensor, by_sum: bool = False) -> Tensor:
    """ReLU with its backward mask written out: the right one, or the one that the sum gives."""
    total = hidden.detach().clamp(min=0) + skip
    return total + (hidden - hidden.detach()) * ((total if by_sum else hidden) > 0)


class Residual(nn.Module):
    def __init__(self, run: Run, add: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.checkpoint, self.add = run.checkpoint, add
        self.stem, self.projection, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(lambda x: self.head(self.add(self.projection(x), x)), self.stem(x))


def train(run: Run, add: Callable[[Tensor, Tensor], Tensor] = in_place, offload: str = "") -> None:
    model = run.prepare(Residual(run, add))
    # An offloader leaves some tensors where they are, as save_on_cpu does with those already on the CPU.
    hooks = saved_tensors_hooks(Tensor.clone if offload == "copy" else Tensor.detach, lambda saved: saved)
    for batch in run.batches(6, 4):
        with run.autocast(), hooks if offload else contextlib.nullcontext():
            loss = model(batch).float().square().mean()
        run.backward(loss)
    run.step()


SILENT = Fails(WrongValues(partial(train, add=partial(masked, by_sum=True))), finding="overwritten")

CASE = Case(
    "inplace-activation",
    "An in-place add overwrites the output that an activation saved",
    report="https://github.com/Veason-silverbullet/NNR/issues/3",
    reference=partial(train, add=masked),
    compare_buffers=True,
    clues=["ReluBackward", "SigmoidBackward", "TanhBackward", "SoftmaxBackward"],
    tell="the tensor is the output of an activation, and += or inplace=True follows it",
    frequency=3,
    variants=[
        failure(
            "reported",
            "The skip connection is added with +=.",
            train,
            [PLAIN, FULL_REENTRANT],
            [Fails(Overwritten((6, 8), node="Relu"), finding="overwritten")],
        ),
        failure(
            "silent-in-checkpoint", "Silent in a non-reentrant checkpoint.", train, [NON_REENTRANT, FULL], [SILENT]
        ),
        failure(
            "silent-offloaded", "Silent under hooks that alias.", partial(train, offload="alias"), [PLAIN], [SILENT]
        ),
        fix(
            "out-of-place",
            "Write branch + skip. Training is unchanged.",
            partial(train, add=out_of_place),
            [PLAIN, FULL, FULL_REENTRANT],
        ),
        control("offloaded-copy", "Hooks that copy keep the old value.", partial(train, offload="copy"), [PLAIN]),
        control("saves-input", "clamp saves its input, not its output.", partial(train, add=saves_input), [PLAIN]),
    ],
)
