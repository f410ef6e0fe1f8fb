"""An optimizer holds the parameter objects that it was given, and knows nothing of the model. Growing a
vocabulary replaces the embedding, so an optimizer that was built earlier goes on holding the old one.

The new embedding gets its gradient in every step and never moves. FSDP2 replaces every parameter as it
shards, so an optimizer that was built before that trains nothing at all.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import FSDP, FULL, FULL_FSDP, PLAIN, TWO_RANKS, Case, Fails, SkippedStep, control, failure, fix
from repros.harness.run import Run

WORDS = 12


class Classifier(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.embedding, self.head = nn.Embedding(WORDS - 2, 8), nn.Linear(8, 3)

    def grow(self) -> None:
        rows = torch.cat([self.embedding.weight.detach(), torch.randn(2, 8)])
        self.embedding = nn.Embedding.from_pretrained(rows, freeze=False)  # FAULT: another parameter

    def forward(self, words: Tensor) -> Tensor:
        return self.checkpoint(self.head, self.embedding(words))


def loop(run: Run, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in run.steps(3):
        for batch in run.batches(16):
            words = (10 * batch).long() % WORDS
            with run.autocast():
                loss = F.cross_entropy(model(words).float(), words % 3)
            run.backward(loss)
        run.step(optimizer)  # FAULT shows here


def train(run: Run, add_group: bool = False) -> None:
    classifier = Classifier(run)
    optimizer = torch.optim.AdamW(classifier.parameters())
    classifier.grow()
    if add_group:
        optimizer.add_param_group({"params": classifier.embedding.parameters()})
    loop(run, run.prepare(classifier), optimizer)


def train_grown(run: Run, optimizer_last: bool = True) -> None:
    classifier = Classifier(run)
    classifier.grow()
    early = list(classifier.parameters())
    model = run.prepare(classifier)
    loop(run, model, torch.optim.AdamW(model.parameters() if optimizer_last else early))


def reference(run: Run) -> None:
    """With the same tensors, and a model that never had any others."""
    grown = Classifier(run)
    grown.grow()
    classifier = Classifier(run)
    classifier.embedding = nn.Embedding(WORDS, 8)
    classifier.load_state_dict(grown.state_dict())
    loop(run, run.prepare(classifier), torch.optim.AdamW(classifier.parameters()))


CASE = Case(
    "stale-optimizer",
    "An optimizer holds parameters that the model has replaced",
    report="https://github.com/huggingface/transformers/pull/3532",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "Tokens are added to the vocabulary after the optimizer was built.",
            train,
            [PLAIN, FULL],
            [Fails(SkippedStep("embedding.weight"), step=0, finding="not-optimized")],
        ),
        failure(
            "before-sharding",
            "The optimizer gets its parameters before FSDP2 shards them.",
            partial(train_grown, optimizer_last=False),
            [FSDP],
            [Fails(SkippedStep(), step=0, finding="not-optimized")],
        ),
        fix(
            "optimizer-last",
            "Build the optimizer once the model is grown and wrapped.",
            train_grown,
            [PLAIN, FULL, FULL_FSDP],
        ),
        fix(
            "add-group",
            "Give the optimizer the new embedding with add_param_group. The other parameters keep their state.",
            partial(train, add_group=True),
            [PLAIN, FULL],
        ),
        control(
            "before-ddp",
            "DDP keeps the parameters that it is given, so there the order does not matter.",
            partial(train_grown, optimizer_last=False),
            [TWO_RANKS],
        ),
    ],
)
