"""A custom Function's backward returns one gradient for each argument. When two arguments are the same tensor,
autograd adds their gradients. In torch 2.11 and 2.12, `torch.compile` merges those arguments into one, and keeps
only the last of their gradients.

Nothing is raised, and the loss is right. Every layer before the Function gets a wrong gradient. From 2.13, Dynamo
leaves such a call uncompiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import COMPILED, FULL_COMPILED, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(value, gate)
        return value * gate.sigmoid()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        value, gate = ctx.saved_tensors
        share = gate.sigmoid()
        return grad * share, grad * value * share * (1 - share)


def same_tensor(hidden: Tensor) -> Any:
    return Gate.apply(hidden, hidden)  # FAULT: the first argument's gradient is lost


def with_a_clone(hidden: Tensor) -> Any:
    return Gate.apply(hidden, hidden.clone())


def gate_only(hidden: Tensor) -> Tensor:
    return hidden.detach() * hidden.sigmoid()


class Net(nn.Module):
    def __init__(self, run: Run, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.checkpoint, self.activation = run.checkpoint, activation
        self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.head, self.activation(self.stem(x).to(x.dtype)))


def train(run: Run, activation: Callable[[Tensor], Tensor] = same_tensor) -> None:
    model = run.prepare(Net(run, activation))
    for x in run.batches(16, 8):
        with run.autocast():
            loss = F.mse_loss(model(x).to(x.dtype), x[:, :1].sin())
        run.backward(loss)
    run.step()


CASE = Case(
    "function-same-input",
    "A compiled Function that is given one tensor twice loses a gradient",
    report="https://github.com/pytorch/pytorch/issues/181146",
    reference=partial(train, activation=F.silu),
    well_conditioned=True,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "One tensor is both the value and the gate.",
            train,
            [COMPILED, FULL_COMPILED],
            [Fails(WrongValues(partial(train, activation=gate_only)), since="2.11", before="2.13")],
        ),
        fix(
            "clone",
            "Pass a clone as the second argument. The call is still compiled.",
            partial(train, activation=with_a_clone),
            [COMPILED, FULL_COMPILED],
        ),
        control("not-compiled", "Autograd itself adds both gradients.", train, [PLAIN]),
    ],
)
