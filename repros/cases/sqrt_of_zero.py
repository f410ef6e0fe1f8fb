"""The square root of zero is zero, but its slope there is infinite. An epsilon that is added after the root
keeps the division, and so the loss, finite. Backward still multiplies that slope by zero, which is NaN.

One black pixel is enough. Without GradScaler the NaN goes into the weights, and with it the step is skipped.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import FULL, PLAIN, Case, Fails, NonFinite, control, failure, fix
from repros.harness.run import Run

EPSILON = 1e-3  # large enough that one over it fits float16


def epsilon_outside(features: Tensor) -> Tensor:
    length = features.square().sum(1, keepdim=True).sqrt()  # FAULT: its slope at zero is infinite
    return features / (length + EPSILON)


def epsilon_inside(features: Tensor) -> Tensor:
    return features / (features.square().sum(1, keepdim=True) + EPSILON**2).sqrt()


def by_norm(features: Tensor) -> Tensor:
    return features / (torch.linalg.vector_norm(features, dim=1, keepdim=True) + EPSILON)


def with_one_more_channel(features: Tensor) -> Tensor:
    return F.normalize(F.pad(features, (0, 0, 0, 0, 0, 1), value=EPSILON), dim=1)[:, :-1]


def where_not_black(features: Tensor) -> Tensor:
    is_black = (features == 0).all(1, keepdim=True)
    return epsilon_outside(features + is_black) * ~is_black


class Perceptual(nn.Module):
    def __init__(self, run: Run, unit: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.checkpoint, self.unit = run.checkpoint, unit
        self.features, self.head = nn.Conv2d(3, 4, 1, bias=False), nn.Conv2d(4, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.unit(self.checkpoint(self.features, images).float()))


def train(run: Run, unit: Callable[[Tensor], Tensor] = epsilon_outside, border: bool = True) -> None:
    model = run.prepare(Perceptual(run, unit))
    for step in run.steps(2):
        for images in run.batches(2, 3, 6, 6):
            if border and step == 1:
                images[:, :, 0] = 0
            with run.autocast():
                loss = (model(images).float() - 1).square().mean()
            run.note(loss=loss.detach())  # it stays the reference's
            run.backward(loss)
        run.step()


CASE = Case(
    "sqrt-of-zero",
    "A finite loss has NaN gradients, from the square root of zero",
    report="https://github.com/richzhang/PerceptualSimilarity/issues/69",
    reference=partial(train, unit=where_not_black),
    compare_buffers=True,
    clues=["SqrtBackward", "PowBackward", "StdBackward"],
    symptoms=[
        "returned nan values in its",
        "loss is nan",
        "loss: nan",
        "loss=nan",
        "grad_norm': nan",
        "grad_norm: nan",
    ],
    tell="the gradient was NaN a step before the loss, and anomaly mode names a root, a power or std",
    frequency=2,
    variants=[
        failure(
            "reported",
            "Features are scaled to unit length, and the second batch has a black border.",
            train,
            [PLAIN, FULL],
            [
                Fails(NonFinite("features.weight"), where={"scaler": False}, step=1, finding="non-finite"),
                Fails(NonFinite("features.weight"), where={"scaler": True}, step=1),  # to explain, one skip is normal
            ],
        ),
        fix(
            "epsilon-inside",
            "Add the epsilon under the root. Very short vectors are scaled a little differently.",
            partial(train, unit=epsilon_inside),
            [PLAIN, FULL],
            reference=partial(train, unit=with_one_more_channel),
        ),
        fix(
            "vector-norm",
            "Use torch.linalg.vector_norm, whose slope at zero is taken as zero. Training is unchanged.",
            partial(train, unit=by_norm),
            [PLAIN, FULL],
        ),
        control(
            "no-border",
            "With no pixel at exactly zero, the same code is fine.",
            partial(train, border=False),
            [PLAIN],
            reference=partial(train, unit=where_not_black, border=False),
        ),
    ],
)
