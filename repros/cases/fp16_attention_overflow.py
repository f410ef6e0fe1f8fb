"""float16 ends at 65504. Attention that multiplies first and scales afterwards overflows in the product, and
softmax makes NaN of the inf.

GradScaler takes that for an overflow of its own scale, which it halves, and skips the step. No scale mends
the forward, so every step is skipped and nothing is raised.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from repros.harness import BF16, FP16, FULL, PLAIN, Case, Fails, SkippedStep, control, failure, fix
from repros.harness.run import Run


def scale_last(keys: Tensor) -> Tensor:
    return keys @ keys.transpose(1, 2) / 8  # FAULT: the product overflows


def scale_first(keys: Tensor) -> Tensor:
    return (keys / 8) @ keys.transpose(1, 2)


def in_float32(keys: Tensor) -> Tensor:
    with torch.autocast(keys.device.type, enabled=False):
        return scale_last(keys.float())


def term_by_term(keys: Tensor) -> Tensor:
    return (keys.float()[:, :, None] * keys.float()[:, None]).sum(-1) / 8


class Attention(nn.Module):
    def __init__(self, run: Run, score: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.checkpoint, self.score, self.project = run.checkpoint, score, nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        keys = self.checkpoint(self.project, x)
        return self.score(keys).softmax(-1) @ keys


def train(run: Run, score: Callable[[Tensor], Tensor] = scale_last, spread: float = 70) -> None:
    model = run.prepare(Attention(run, score))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in run.steps(3):
        for batch in run.batches(2, 6, 64):
            with run.autocast():
                loss = model(spread * batch / batch.std()).float().abs().mean()
            run.backward(loss)
        run.step(optimizer)


CASE = Case(
    "fp16-attention-overflow",
    "float16 attention overflows, and GradScaler skips every step",
    report="https://github.com/ultralytics/ultralytics/pull/24990",
    reference=partial(train, score=term_by_term),
    compare_buffers=True,
    clues=["SoftmaxBackward", "BmmBackward", "fp16", "float16"],
    symptoms=[
        "returned nan values in its",
        "loss is nan",
        "loss: nan",
        "loss=nan",
        "Current loss scale already at minimum",
    ],
    tell="it is float16, the loss itself is NaN, and the loss scale keeps falling",
    frequency=2,
    variants=[
        failure(
            "reported",
            "Scores of large activations are scaled only after the product.",
            train,
            [FP16, FULL],
            [Fails(SkippedStep(non_finite="*"), step=0, finding="non-finite")],
        ),
        fix(
            "scale-first",
            "Scale the queries before the product. Training is unchanged, and scores may be eight times as large.",
            partial(train, score=scale_first),
            [FP16, FULL],
        ),
        fix(
            "float32-scores",
            "Compute the scores outside autocast. They take twice the memory, and cannot overflow.",
            partial(train, score=in_float32),
            [FP16, FULL],
        ),
        control("wider-range", "float32 and bfloat16 both have the range.", train, [PLAIN, BF16]),
        control(
            "smaller-activations",
            "At a third of the size, the product fits float16.",
            partial(train, spread=23),
            [FP16],
            reference=partial(train, score=term_by_term, spread=23),
        ),
    ],
)
