"""A checkpoint runs its function again in backward, and that run sees the module as it is by then. If the
active adapter is an attribute, and a second input has switched it, the first input is recomputed through the
wrong adapter.

The adapters have the same shapes, so nothing is raised. The first adapter's gradient is taken at the second's
values.
"""

from functools import partial

import torch
from torch import Tensor, nn

from repros.harness import FULL, NON_REENTRANT, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run

NAMES = ("photo", "depth")


class Adapted(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint, self.active = run.checkpoint, NAMES[0]
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.adapters = nn.ModuleDict({name: nn.Linear(6, 6) for name in NAMES})

    def layer(self, x: Tensor, name: str | None = None) -> Tensor:
        return torch.tanh(self.base(x) + self.adapters[name or self.active](x))  # FAULT: it is read again in backward

    def encode(self, x: Tensor, name: str) -> Tensor:
        self.active = name
        return self.checkpoint(self.layer, x)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([self.encode(x, name) for x, name in zip(inputs, NAMES, strict=True)])


class NamePassed(Adapted):
    def encode(self, x: Tensor, name: str) -> Tensor:
        return self.checkpoint(self.layer, x, name)


class TwinAdapters(Adapted):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.adapters["depth"].load_state_dict(self.adapters["photo"].state_dict())


class ByHand(Adapted):
    def encode(self, x: Tensor, name: str) -> Tensor:
        return (self.adapters[name](x) + self.base(x)).tanh()


class SlopeOfTheLast(Adapted):
    """The right values, with the slope that tanh has after the last adapter."""

    def encode(self, x: Tensor, name: str) -> Tensor:
        own, last = (self.base(x) + self.adapters[each](x) for each in (name, NAMES[-1]))
        slope = (last.detach() + (own - own.detach())).tanh()
        return own.tanh().detach() + (slope - slope.detach())


def train(run: Run, build: type[Adapted] = Adapted) -> None:
    model = run.prepare(build(run))
    for inputs in run.batches(2, 4, 6):
        with run.autocast():
            loss = model(inputs).float().square().mean()
        run.backward(loss)
    run.step()


CASE = Case(
    "adapter-switched",
    "A checkpoint recomputes with another adapter than its forward used",
    report="https://github.com/huggingface/peft/issues/2832",
    reference=partial(train, build=ByHand),
    well_conditioned=True,
    compare_buffers=True,
    clues=["peft", "lora", "adapter"],
    variants=[
        failure(
            "reported",
            "Two inputs go through one checkpointed layer, each with its own adapter.",
            train,
            [NON_REENTRANT, FULL],
            [Fails(WrongValues(partial(train, build=SlopeOfTheLast)), finding="recompute-differs")],
        ),
        fix(
            "pass-the-name",
            "Pass the adapter's name through the checkpoint. Training is unchanged.",
            partial(train, build=NamePassed),
            [NON_REENTRANT, FULL],
        ),
        control("no-checkpoint", "With no recomputation, switching is fine.", train, [PLAIN]),
        control(
            "twin-adapters",
            "Adapters that are still equal hide it, as two fresh LoRAs would in their first step.",
            partial(train, build=TwinAdapters),
            [NON_REENTRANT],
            reference=partial(train, build=TwinAdapters),
        ),
    ],
)
