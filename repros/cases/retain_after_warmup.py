"""`torch.compile` compiles a backward when it first runs. Unless that call retains the graph, the backward is allowed
to reuse the memory of the saved activations, which are then called donated buffers. It refuses every later call that
retains the graph. So a job that starts to balance two losses by their gradients after a warm-up fails only then.

The change is deliberate: donation saves memory, and is on by default from torch 2.6.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import COMPILED, FULL_COMPILED, PLAIN, Case, Fails, Package, Raises, control, failure, fix
from repros.harness.run import Run

STEPS, WARM_UP = 3, 2


class Autoencoder(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.stem, self.encoder, self.decoder = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(4, 8)

    def forward(self, x: Tensor) -> Tensor:
        code = self.encoder(self.stem(x).tanh())  # what tanh saves is donated
        return self.checkpoint(self.decoder, code).float()


def gradient_norm(loss: Tensor, weight: Tensor) -> Tensor:
    return torch.autograd.grad(loss, weight, retain_graph=True)[0].norm()  # FAULT: the first backward did not retain


def train(run: Run, warm_up: int = WARM_UP, retain_first: bool = False) -> None:
    autoencoder = Autoencoder(run)
    model, shared = run.prepare(autoencoder), autoencoder.encoder.weight
    for step in run.steps(STEPS):
        for x in run.batches(16, 8):
            with run.autocast():
                output = model(x)
            loss = F.mse_loss(output, x)
            if step >= warm_up:
                penalty = output.square().mean()
                loss = loss + penalty * gradient_norm(loss, shared) / gradient_norm(penalty, shared)
            run.backward(loss, retain_graph=retain_first and step == 0)
        run.step()


def train_without_donation(run: Run) -> None:
    from torch._functorch import config  # private, but it is the switch that the message names

    with config.patch(donated_buffer=False):
        train(run)


DONATED = Raises("RuntimeError", "This backward function was compiled with non-empty donated buffers")

CASE = Case(
    "retain-after-warmup",
    "A compiled backward refuses retain_graph once it has run without it",
    report="https://github.com/pytorch/pytorch/pull/139669",
    reference=train,
    compare_buffers=True,
    tell="a compiled model's backward first runs plainly, and later with retain_graph or create_graph",
    variants=[
        failure(
            "reported",
            "After a warm-up, a second loss is weighted by the ratio of two gradient norms.",
            train,
            [COMPILED, FULL_COMPILED],
            [Fails(DONATED, since="2.6", step=WARM_UP)],
        ),
        fix(
            "no-donation",
            "Set torch._functorch.config.donated_buffer = False before compiling. Backward may need more memory.",
            train_without_donation,
            [COMPILED, FULL_COMPILED],
            needs=[Package("torch", since="2.6")],
        ),
        fix(
            "retain-first",
            "Pass retain_graph=True to the first backward, so that this graph is compiled without donation.",
            partial(train, retain_first=True),
            [COMPILED, FULL_COMPILED],
        ),
        control("not-compiled", "Autograd itself decides anew in each backward.", train, [PLAIN]),
    ],
)
