"""A fused Triton loss saves memory by storing its gradient over its input. The kernel writes through a
pointer, so no version counter moves. If the operator before it saved that tensor, as a sigmoid saves its
output, backward reads the gradient in place of the values and raises nothing.

On the CPU the kernel runs under Triton's interpreter.
"""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repros.harness import FULL, PLAIN, Case, Fails, Overwritten, Package, WrongValues, control, failure, fix
from repros.harness.run import Run

tl: Any = None  # Triton looks for it among a kernel's globals


def build_kernel(device: torch.device) -> Any:
    global tl
    os.environ["TRITON_INTERPRET"] = "1" if device.type == "cpu" else "0"
    import triton
    import triton.language as tl

    def squared_error(values, targets, losses, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        gap = tl.load(values + at) - tl.load(targets + at)
        tl.store(losses + at, gap * gap)
        tl.store(values + at, 2 * gap)

    return triton.jit(squared_error)


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, targets: Tensor, kernel: Any, how: str) -> Tensor:
        scratch, losses = values.clone() if how == "clone" else values, torch.empty_like(values)
        kernel[(len(values),)](scratch, targets, losses, WIDTH=values.shape[1])  # FAULT: overwrites its input
        if how == "announce":
            torch.autograd.graph.increment_version(scratch)
        ctx.save_for_backward(scratch)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad * ctx.saved_tensors[0], None, None, None


class Scorer(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.layer = run, nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        with self.run.autocast():
            return self.run.checkpoint(self.layer, x).float()


def train(run: Run, how: str = "overwrite", squash: bool = True) -> None:
    model, kernel = run.prepare(Scorer(run)), build_kernel(run.device)
    for batch in run.batches(8, 64):
        scores = model(batch).sigmoid() if squash else model(batch)  # SAVED: the sigmoid's output
        run.backward(FusedLoss.apply(scores, batch.sigmoid(), kernel, how) / len(batch))
    run.step()


def reference(run: Run, squash: bool = True, spoiled: bool = False) -> None:
    model = run.prepare(Scorer(run))
    for batch in run.batches(8, 64):
        logits = model(batch)
        gap = (logits.sigmoid() if squash else logits) - batch.sigmoid()
        read = 2 * gap.detach()  # what the sigmoid's backward takes for its output
        run.backward((logits * read * read * (1 - read) if spoiled else gap.square()).sum() / len(batch))
    run.step()


TRITON = [Package("triton", since="3.2")]

CASE = Case(
    "triton-overwrites-saved",
    "A Triton kernel overwrites a saved tensor, unseen by the version check",
    report="https://github.com/linkedin/Liger-Kernel/issues/272",
    reference=reference,
    compare_buffers=True,
    clues=["triton", "liger"],
    variants=[
        failure(
            "reported",
            "The loss leaves its gradient in a sigmoid's output.",
            train,
            [PLAIN, FULL],
            [Fails(WrongValues(partial(reference, spoiled=True)), finding="overwritten")],
            needs=TRITON,
        ),
        fix(
            "clone",
            "Have the kernel write to a clone. Training is unchanged, and the memory is no longer saved.",
            partial(train, how="clone"),
            [PLAIN, FULL],
            needs=TRITON,
        ),
        control(
            "announced",
            "With increment_version after the kernel, autograd sees the write and raises.",
            partial(train, how="announce"),
            [PLAIN],
            [Fails(Overwritten((8, 64), node="Sigmoid"), finding="overwritten", blames=False)],
            needs=TRITON,
        ),
        control(
            "after-linear",
            "A linear layer does not save its output, so there the trick is sound.",
            partial(train, squash=False),
            [PLAIN],
            reference=partial(reference, squash=False),
            needs=TRITON,
        ),
    ],
)
