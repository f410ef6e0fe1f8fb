"""Offloading copies each saved activation to the host on a side stream, so that the forward need not wait.
Two streams run in no order unless they are told to, and there are two ways to forget that.

Backward may fetch the pinned buffer before the copy has filled it, and get the previous batch's values. Or,
with no record_stream, the allocator may give the activation's memory to a later layer before the copy has
read it. Neither raises. The sleeps stand for a busy link to the host, and the first two batches load kernels,
which can hide a race.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from repros.harness import PLAIN, Case, Fails, WrongGradient, WrongValues, control, failure, fix
from repros.harness.run import Run


def train(run: Run, wait: bool = False, one_stream: bool = False) -> None:
    layer = run.prepare(nn.Linear(512, 512))
    side = torch.cuda.current_stream() if one_stream else torch.cuda.Stream()
    parked = torch.zeros(512, 512).pin_memory()

    def pack(tensor: Tensor) -> Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            parked.copy_(tensor.detach(), non_blocking=True)
        tensor.record_stream(side)
        return parked

    def unpack(host: Tensor) -> Tensor:
        if wait:
            torch.cuda.current_stream().wait_stream(side)
        return host.to(run.device, non_blocking=True, copy=True)  # FAULT: the side stream has yet to fill it

    for batch in run.micro_batches(layer, 3, 512, 512):
        layer.zero_grad(set_to_none=True)
        torch.autograd.grad(layer(batch).tanh().sum(), list(layer.parameters()))
        hidden = layer(batch)
        with saved_tensors_hooks(pack, unpack):
            hidden = hidden.tanh()  # SAVED: its output
        run.backward(hidden.sum())
        torch.cuda.synchronize()
    run.step()


def reference(run: Run, saved_from: int = 2) -> None:
    """The last batch's gradient, with the slope that tanh had on batch `saved_from`."""
    layer = run.prepare(nn.Linear(512, 512))
    batches = list(run.micro_batches(layer, 3, 512, 512))
    slope = 1 - layer(batches[saved_from]).detach().tanh().square()
    run.backward((layer(batches[2]) * slope).sum())
    run.step()


def six_layers() -> nn.Module:
    return nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(256, 256), nn.Tanh())))


def train_deep(run: Run, record: bool = False) -> None:
    model, side = run.prepare(six_layers()), torch.cuda.Stream()
    first, (batch,) = next(model.parameters()), run.batches(512, 256)

    def pack(tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, pin_memory=True)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            host.copy_(tensor.detach(), non_blocking=True)  # FAULT: by then the memory is another layer's
        if record:
            tensor.record_stream(side)
        return host

    def unpack(host: Tensor) -> Tensor:
        torch.cuda.current_stream().wait_stream(side)
        return host.to(run.device, non_blocking=True)

    torch.autograd.grad(model(batch).sum(), first)
    for _ in range(3):
        with saved_tensors_hooks(pack, unpack):
            loss = model(batch).sum()  # SAVED: every layer's input and output
        (gradient,) = torch.autograd.grad(loss, first)
        torch.cuda.synchronize()
    first.grad = gradient
    run.step()


def deep_reference(run: Run) -> None:
    model = run.prepare(six_layers())
    for batch in run.batches(512, 256):
        run.backward(model(batch).sum(), inputs=[next(model.parameters())])
    run.step()


ON_A_CARD: dict[str, Any] = {"cuda_only": True, "candidate": True, "fresh": True}

CASE = Case(
    "offload-race",
    "Offloaded activations race with the stream that copies them",
    report="https://github.com/NVIDIA/Megatron-LM/issues/7398",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "Backward fetches the pinned buffer without waiting for the side stream.",
            train,
            [PLAIN],
            [Fails(WrongValues(partial(reference, saved_from=1)), seen_on="2.11.0")],
            **ON_A_CARD,
        ),
        failure(
            "freed-early",
            "The activation is freed before its copy has run (https://github.com/meta-pytorch/torchrec/pull/4231).",
            train_deep,
            [PLAIN],
            [Fails(WrongGradient("0.weight"), seen_on="2.11.0")],
            reference=deep_reference,
            **ON_A_CARD,
        ),
        fix(
            "wait-stream", "Have backward's stream wait for the copy.", partial(train, wait=True), [PLAIN], **ON_A_CARD
        ),
        fix(
            "record-stream",
            "Call record_stream. The memory is then held until the copy is done.",
            partial(train_deep, record=True),
            [PLAIN],
            reference=deep_reference,
            **ON_A_CARD,
        ),
        control("one-stream", "On one stream all is in order.", partial(train, one_stream=True), [PLAIN], **ON_A_CARD),
    ],
)
