"""The gradient of binary cross-entropy on probabilities can be too large for float16. CUDA's autocast
therefore refuses the function, even on float32 inputs. The CPU's accepts it, so a script that was tried there
fails on its first GPU step.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import FP16, PLAIN, Case, Fails, Raises, control, failure, fix
from repros.harness.run import Run


def on_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy(logits.float().sigmoid(), labels)  # FAULT: refused under CUDA's autocast


def on_logits(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, labels)


def written_out(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.float().exp().log1p() - labels * logits.float()).mean()


def train(run: Run, loss_of: Callable[[Tensor, Tensor], Tensor] = on_probabilities) -> None:
    head = run.prepare(nn.Linear(16, 1))
    for batch in run.batches(32, 16):
        with run.autocast():
            loss = loss_of(head(batch), (batch[:, :1] > 0).float())
        run.backward(loss)
    run.step()


UNSAFE = Raises("RuntimeError", "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast")

CASE = Case(
    "bce-under-autocast",
    "CUDA's autocast refuses binary cross-entropy on probabilities",
    report="https://github.com/Megvii-BaseDetection/YOLOX/issues/336",
    reference=partial(train, loss_of=written_out),
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "A sigmoid head is trained with binary_cross_entropy inside autocast.",
            train,
            [FP16],
            [Fails(UNSAFE, where={"device": "cuda"}, seen_on="2.11.0")],
            candidate=True,
        ),
        fix(
            "with-logits",
            "Drop the sigmoid, and use binary_cross_entropy_with_logits. Training is unchanged.",
            partial(train, loss_of=on_logits),
            [FP16],
            candidate=True,
        ),
        control("no-autocast", "Without autocast the same loss is fine.", train, [PLAIN], candidate=True),
    ],
)
