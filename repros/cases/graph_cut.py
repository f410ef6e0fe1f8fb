"""A gradient reaches only what the loss has a history of. An integer result such as argmax has none, and
neither has anything computed under no_grad.

If the cut takes the whole history, backward raises. If some other parameter still reaches the loss, nothing
is raised and the part above the cut never trains. DDP notices that, but only in the next step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import FULL, PLAIN, Case, Fails, NoGradient, Raises, control, failure, fix
from repros.harness.run import Run

BINS = 10


def best_bin(scores: Tensor) -> Tensor:
    best = scores.argmax(-1)  # FAULT: an integer has no history
    return best.float() / (BINS - 1)


def expected_bin(scores: Tensor) -> Tensor:
    return scores.softmax(-1) @ torch.linspace(0, 1, BINS).to(scores)


def weighted_by_hand(scores: Tensor) -> Tensor:
    weights = scores.exp()
    return (weights * torch.arange(BINS).to(scores)).sum(-1) / weights.sum(-1) / (BINS - 1)


def best_score(scores: Tensor) -> Tensor:
    return scores.max(-1).values


class Regressor(nn.Module):
    def __init__(self, run: Run, tower_has_grad: bool) -> None:
        super().__init__()
        self.checkpoint, self.tower_has_grad = run.checkpoint, tower_has_grad
        self.tower, self.head = nn.Sequential(nn.Linear(6, 8), nn.GELU()), nn.Linear(8, BINS)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.tower_has_grad:
            features = self.tower(pixels)
        else:
            with torch.no_grad():  # FAULT: written for a frozen tower
                features = self.tower(pixels)  # FAULT shows here
        return self.checkpoint(self.head, features)


def train(
    run: Run, decode: Callable[[Tensor], Tensor] = best_bin, tower_has_grad: bool = True, frozen: bool = False
) -> None:
    regressor = Regressor(run, tower_has_grad)
    regressor.tower.requires_grad_(not frozen)
    model = run.prepare(regressor)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in run.steps(2):
        for pixels in run.batches(4, 6):
            with run.autocast():
                scores = model(pixels)
            run.backward(F.mse_loss(decode(scores.float()), pixels[:, 0].sigmoid()))
        run.step(optimizer)


REFERENCE = partial(train, decode=weighted_by_hand)
NO_GRAD_TOWER = partial(train, decode=expected_bin, tower_has_grad=False)
UNREDUCED = Raises("RuntimeError", "Expected to have finished reduction in the prior iteration")

CASE = Case(
    "graph-cut",
    "argmax or no_grad cuts the graph between the parameters and the loss",
    report="https://github.com/LZGMatrix/BOP19_CDPN_2019ICCV/issues/4",
    reference=REFERENCE,
    compare_buffers=True,
    clues=["argmax"],
    tell="something on the way to the loss uses argmax, detach, .item(), NumPy or no_grad",
    frequency=3,
    variants=[
        failure(
            "reported",
            "The loss is taken on a coordinate that argmax decoded.",
            train,
            [PLAIN, FULL],
            [
                Fails(
                    Raises("RuntimeError", "does not require grad and does not have a grad_fn"),
                    step=0,
                    finding="no-gradient",
                )
            ],
        ),
        failure(
            "silent-tower",
            "A tower that is meant to train runs under no_grad (https://github.com/TinyLLaVA/TinyLLaVA_Factory/issues/17).",
            NO_GRAD_TOWER,
            [PLAIN, FULL],
            [
                Fails(NoGradient("tower.*"), where={"ranks": 0}, step=0, finding="no-gradient"),
                Fails(UNREDUCED, where={"ranks": 2}, step=1, finding="no-gradient"),
            ],
        ),
        fix(
            "soft-argmax",
            "Decode the expected bin, and run the tower with gradients on. The loss then sees every score.",
            partial(train, decode=expected_bin),
            [PLAIN, FULL],
        ),
        fix(
            "freeze-tower",
            "If the tower is not to train, freeze it. no_grad is then harmless.",
            partial(NO_GRAD_TOWER, frozen=True),
            [PLAIN, FULL],
            reference=partial(REFERENCE, frozen=True),
        ),
        control(
            "largest-score",
            "The largest score has a history. It is only its index that has none.",
            partial(train, decode=best_score),
            [PLAIN],
            reference=partial(train, decode=best_score),
        ),
    ],
)
