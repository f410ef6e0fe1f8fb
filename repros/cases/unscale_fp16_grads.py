"""Casting a whole model with .half() gives its trainable parameters float16 gradients. GradScaler refuses
to unscale those, because dividing them would bring back the underflow that scaling is there to prevent.

Mixed precision needs float32 master weights for whatever trains. Frozen weights may stay in float16.
"""

from functools import partial

from torch import Tensor, nn

from repros.harness import FP16, FULL, Case, Fails, Raises, Setup, control, failure, fix
from repros.harness.run import Run


class Adapted(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.backbone, self.adapter = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.adapter, self.backbone(x).tanh())


def train(run: Run, half: bool = True, upcast_adapter: bool = False) -> None:
    adapted = Adapted(run)
    if half:
        adapted.half()  # FAULT: the adapter becomes float16 too
    if upcast_adapter:
        adapted.adapter.float()
    model = run.prepare(adapted)
    for batch in run.batches(4, 8):
        with run.autocast():
            loss = model(batch).float().square().mean()
        run.backward(loss)
    run.step()


CASE = Case(
    "unscale-fp16-grads",
    "GradScaler refuses the gradients of float16 parameters",
    report="https://github.com/huggingface/diffusers/issues/6442",
    reference=partial(train, half=False),
    well_conditioned=True,
    compare_buffers=True,
    clues=["grad_scaler"],
    variants=[
        failure(
            "reported",
            "The whole model is cast to float16 and trained with GradScaler.",
            train,
            [FP16, FULL],
            [Fails(Raises("ValueError", "Attempting to unscale FP16 gradients"))],
        ),
        fix(
            "upcast-adapter",
            "Cast what trains back to float32. The frozen weights still take half the memory.",
            partial(train, upcast_adapter=True),
            [FP16, FULL],
        ),
        control(
            "no-scaler",
            "Without GradScaler it runs, though small gradients and updates can vanish.",
            train,
            [Setup("float16")],
        ),
    ],
)
