"""A CUDA graph replays kernels with the arguments that they were captured with. A learning rate that is a
Python number is such an argument, so a captured optimizer step never hears of the scheduler. A tensor's is
read at each replay.

Nothing is raised, and the optimizer goes on reporting the lowered rate. The report is a request for the
tensor form.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from repros.harness import PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run

RATE, REPLAYS = 0.1, 4


def weight_with_gradient(run: Run) -> nn.Parameter:
    """With a constant gradient, Adam moves by the learning rate."""
    (weight,) = run.prepare(nn.ParameterList([nn.Parameter(torch.zeros(64))])).parameters()
    weight.grad = torch.ones_like(weight)
    return weight


def train(run: Run, as_tensor: bool = False, decay: float = 0.5) -> None:
    rate = torch.tensor(RATE, device=run.device) if as_tensor else RATE
    optimizer = torch.optim.Adam([weight_with_gradient(run)], lr=rate, fused=True, capturable=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=decay)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        optimizer.step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        optimizer.step()  # FAULT: the rate is captured as a number
    for _ in range(REPLAYS):
        scheduler.step()
        graph.replay()


def reference(run: Run, decay: float = 0.5) -> None:
    optimizer = torch.optim.Adam([weight_with_gradient(run)])
    for step in range(1 + REPLAYS):
        optimizer.param_groups[0]["lr"] = RATE * decay**step
        optimizer.step()


ON_A_CARD: dict[str, Any] = {"cuda_only": True, "candidate": True, "fresh": True}

CASE = Case(
    "graph-freezes-lr",
    "A captured optimizer step ignores the scheduler",
    report="https://github.com/pytorch/pytorch/issues/106802",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "Fused Adam is captured with a float learning rate, which a scheduler then halves four times.",
            train,
            [PLAIN],
            [Fails(WrongValues(partial(reference, decay=1.0)), seen_on="2.11.0")],
            **ON_A_CARD,
        ),
        fix(
            "tensor-rate",
            "Pass the learning rate as a tensor on the device. The scheduler fills it in place.",
            partial(train, as_tensor=True),
            [PLAIN],
            **ON_A_CARD,
        ),
        control(
            "constant-rate",
            "With a constant rate, the captured number stays right.",
            partial(train, decay=1.0),
            [PLAIN],
            reference=partial(reference, decay=1.0),
            **ON_A_CARD,
        ),
    ],
)
