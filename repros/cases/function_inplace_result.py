"""A custom Function's forward may work in place on a tensor that it made itself. In torch 2.11, `torch.compile`
makes that tensor an output of the Function twice: as it was before the write, and as the result. Autograd sends
the gradient to the extra output, which backward never reads.

Nothing is raised, and the loss is right. Every layer before the Function gets a gradient of zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import COMPILED, FULL_COMPILED, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        result = x.sin()
        result += x  # FAULT: writes to the tensor that is returned
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        return grad * (x.cos() + 1)


class OutOfPlace(InPlace):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sin() + x


def by_hand(x: Tensor, share: float) -> Tensor:
    """The same values, with this share of their gradient."""
    result = x.sin() + x
    return result.detach() + share * (result - result.detach())


class Net(nn.Module):
    def __init__(self, run: Run, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.checkpoint, self.activation = run.checkpoint, activation
        self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.head, self.activation(self.stem(x).to(x.dtype)))


def fit(run: Run, activation: Callable[[Tensor], Tensor]) -> None:
    model = run.prepare(Net(run, activation))
    for x in run.batches(16, 8):
        with run.autocast():
            loss = F.mse_loss(model(x).to(x.dtype), x[:, :1].sin())
        run.backward(loss)
    run.step()


def train(run: Run, function: type[InPlace] = InPlace) -> None:
    fit(run, lambda x: function.apply(x))


def reference(run: Run, share: float = 1.0) -> None:
    fit(run, partial(by_hand, share=share))


CASE = Case(
    "function-inplace-result",
    "A compiled Function that builds its result in place passes back zeros",
    report="https://github.com/pytorch/pytorch/issues/180642",
    reference=reference,
    well_conditioned=True,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "The forward adds to its result with +=.",
            train,
            [COMPILED, FULL_COMPILED],
            [Fails(WrongValues(partial(reference, share=0.0)), since="2.11", before="2.12")],
        ),
        fix(
            "out-of-place",
            "Return a new tensor from the last operation.",
            partial(train, function=OutOfPlace),
            [COMPILED, FULL_COMPILED],
        ),
        control("not-compiled", "Autograd itself sees only the finished result.", train, [PLAIN]),
    ],
)
