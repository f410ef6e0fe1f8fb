"""A reentrant checkpoint is one autograd Function, whose only inputs are its tensor arguments. When those
come from frozen layers, its output needs no gradient, so backward never enters it and the adapter inside
learns nothing. The head still trains and the loss still falls; PyTorch only warns.
"""

from functools import partial

from torch import Tensor, nn

from repros.harness import (
    FULL,
    FULL_REENTRANT,
    NON_REENTRANT,
    PLAIN,
    REENTRANT,
    Case,
    Fails,
    NoGradient,
    Raises,
    control,
    failure,
    fix,
)
from repros.harness.run import Run


class Adapted(nn.Module):
    def __init__(self, run: Run, frozen: tuple[str, ...], mark_input: bool) -> None:
        super().__init__()
        self.checkpoint, self.mark_input = run.checkpoint, mark_input
        self.embed, self.adapter, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        for name in frozen:
            getattr(self, name).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        embedded = self.embed(x)
        if self.mark_input:
            embedded.requires_grad_()
        features = self.checkpoint(self.adapter, embedded)  # FAULT: no argument requires a gradient
        return self.head(features)


def train(run: Run, frozen: tuple[str, ...] = ("embed",), mark_input: bool = False) -> None:
    model = run.prepare(Adapted(run, frozen, mark_input))
    for batch in run.batches(6, 4):
        with run.autocast():
            loss = model(batch).float().square().mean()
        run.backward(loss)
    run.step()


ADAPTER_ONLY, ALL_LAYERS = partial(train, frozen=("embed", "head")), partial(train, frozen=())
STARVED = NoGradient(("adapter.weight", "adapter.bias"), warning="None of the inputs have requires_grad=True")

CASE = Case(
    "frozen-checkpoint-input",
    "Frozen inputs to a reentrant checkpoint leave an adapter without gradients",
    report="https://github.com/huggingface/transformers/issues/26221",
    reference=train,
    well_conditioned=True,
    compare_buffers=True,
    clues=["gradient_checkpointing", "utils/checkpoint.py", "peft", "lora"],
    tell="a reentrant checkpoint has frozen inputs, as under LoRA, and warned that none requires a gradient",
    frequency=2,
    variants=[
        failure(
            "reported",
            "A checkpointed adapter sits on frozen embeddings.",
            train,
            [REENTRANT, FULL_REENTRANT],
            [Fails(STARVED, finding="no-gradient")],
        ),
        failure(
            "frozen-head",
            "With nothing else to train, as in LoRA, it raises.",
            ADAPTER_ONLY,
            [REENTRANT],
            [Fails(Raises("RuntimeError", "does not require grad and does not have a grad_fn"), finding="no-gradient")],
            reference=ADAPTER_ONLY,
        ),
        fix(
            "non-reentrant",
            "Pass use_reentrant=False. Training is as without a checkpoint.",
            train,
            [NON_REENTRANT, FULL],
        ),
        fix(
            "mark-input",
            "Call requires_grad_() on the input. It costs one gradient that nobody uses.",
            partial(train, mark_input=True),
            [REENTRANT, FULL_REENTRANT],
        ),
        control("no-checkpoint", "Frozen embeddings alone are fine.", train, [PLAIN]),
        control("nothing-frozen", "So is the checkpoint alone.", ALL_LAYERS, [REENTRANT], reference=ALL_LAYERS),
    ],
)
