"""A CUDA graph writes its gradients to the same memory in every replay. Where `.grad` is None, autograd
adopts that memory as the gradient and does not copy it, so the next micro-batch's replay overwrites what had
accumulated.

make_graphed_callables raises nothing, and the sum is twice the last micro-batch's gradient. torch.compile's
reduce-overhead mode keeps track of that memory, and raises.
"""

import copy
import os
from functools import partial
from typing import Any

import torch
from torch import nn

from repros.harness import PLAIN, Case, Fails, Raises, WrongValues, control, failure, fix
from repros.harness.run import Run


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))


def two_matrices() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 32, bias=False))


def own_gradients(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)


def train(run: Run, preallocate: bool = False, count: int = 2) -> None:
    model = run.prepare(network())
    eager = copy.deepcopy(model)  # it runs in between, as it did when this was seen
    graphed: Any = torch.cuda.make_graphed_callables(model, (torch.randn(16, 32, device=run.device),))
    if preallocate:
        own_gradients(model)
    for batch in run.micro_batches(model, count, 16, 32):
        eager(batch).square().mean().backward()
        run.backward(graphed(batch).square().mean())  # FAULT: the replay overwrites .grad, and is then added to it
    run.step()


def reference(run: Run, weights: tuple[int, ...] = (1, 1)) -> None:
    model = run.prepare(network())
    losses = [model(batch).square().mean() for batch in run.micro_batches(model, len(weights), 16, 32)]
    run.backward(torch.stack([weight * loss for weight, loss in zip(weights, losses, strict=True)]).sum())
    run.step()


def train_compiled(run: Run, preallocate: bool = False) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    model = run.prepare(two_matrices())
    eager, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
    if preallocate:
        own_gradients(model)
    for batch in run.micro_batches(model, 4, 16, 64):
        eager(batch).square().mean().backward()
        torch.compiler.cudagraph_mark_step_begin()
        run.backward(compiled(batch).square().mean())  # FAULT: .grad lives in the graph's pool
    run.step()


def compiled_reference(run: Run) -> None:
    model = run.prepare(two_matrices())
    run.backward(4 * model(torch.cat(list(run.micro_batches(model, 4, 16, 64)))).square().mean())
    run.step()


ON_A_CARD: dict[str, Any] = {"cuda_only": True, "candidate": True, "fresh": True}
OVERWRITTEN = Raises(
    "RuntimeError", "accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run"
)

CASE = Case(
    "graphed-accumulation",
    "A CUDA graph's replay overwrites the gradients that had accumulated",
    report="https://github.com/pytorch/pytorch/issues/181723",
    reference=reference,
    compare_buffers=True,
    clues=["AccumulateGrad", "backward"],
    tell="it comes from backward, with gradient accumulation; an output kept across steps gives it too",
    variants=[
        failure(
            "reported",
            "Two micro-batches go through make_graphed_callables.",
            train,
            [PLAIN],
            [Fails(WrongValues(partial(reference, weights=(0, 2))), seen_on="2.11.0")],
            **ON_A_CARD,
        ),
        failure(
            "reduce-overhead",
            "Four go through a compiled model (https://github.com/pytorch/pytorch/issues/169545).",
            train_compiled,
            [PLAIN],
            [Fails(OVERWRITTEN, seen_on="2.11.0")],
            reference=compiled_reference,
            **ON_A_CARD,
        ),
        fix(
            "own-gradients",
            "Give each parameter a gradient of its own first, and zero it in place from then on.",
            partial(train, preallocate=True),
            [PLAIN],
            **ON_A_CARD,
        ),
        fix(
            "reduce-overhead-own-gradients",
            "The same for the compiled model.",
            partial(train_compiled, preallocate=True),
            [PLAIN],
            reference=compiled_reference,
            **ON_A_CARD,
        ),
        control(
            "one-micro-batch",
            "With nothing to accumulate, the adopted memory is right.",
            partial(train, count=1),
            [PLAIN],
            reference=partial(reference, weights=(1,)),
            **ON_A_CARD,
        ),
    ],
)
