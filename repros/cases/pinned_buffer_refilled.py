"""A non-blocking upload from pinned memory is only queued, and reads the buffer when the GPU gets to it. A
host that runs ahead refills its one staging buffer in the meantime, so later micro-batches are trained on in
place of earlier ones.

Nothing is raised. The sleep stands for the rest of a large model, and a first pass loads kernels, which can
hide a race. The report is about inference.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repros.harness import PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run


def train(run: Run, wait: bool = False, pinned: bool = True) -> None:
    model = run.prepare(nn.Linear(512, 8))
    batches = [batch.cpu() for batch in run.micro_batches(model, 4, 512, 512)]
    staging, uploaded = torch.empty(512, 512, pin_memory=pinned), torch.cuda.Event()

    def staged() -> Iterator[Tensor]:
        for host in batches:
            if wait:
                uploaded.synchronize()
            staging.copy_(host)  # FAULT: its last contents may not have been uploaded yet
            batch = staging.to(run.device, non_blocking=True)
            uploaded.record()
            yield batch

    def accumulate(loader: Iterable[Tensor]) -> None:
        model.zero_grad(set_to_none=True)
        for batch in loader:
            run.backward(model(batch).square().mean())
            torch.cuda._sleep(300_000_000)
        torch.cuda.synchronize()

    accumulate(host.to(run.device) for host in batches)
    accumulate(staged())
    run.step()


def reference(run: Run, order: Sequence[int] = (0, 1, 2, 3)) -> None:
    model = run.prepare(nn.Linear(512, 8))
    batches = list(run.micro_batches(model, 4, 512, 512))
    run.backward(len(order) * model(torch.cat([batches[each] for each in order])).square().mean())
    run.step()


ON_A_CARD: dict[str, Any] = {"cuda_only": True, "candidate": True, "fresh": True}

CASE = Case(
    "pinned-buffer-refilled",
    "The host refills a pinned buffer before its upload has run",
    report="https://github.com/NVIDIA/Megatron-LM/pull/5715",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "Four micro-batches go through one buffer. Only the first upload runs before the last refill.",
            train,
            [PLAIN],
            [Fails(WrongValues(partial(reference, order=(0, 3, 3, 3))), seen_on="2.11.0")],
            **ON_A_CARD,
        ),
        fix(
            "wait-for-upload",
            "Wait for an event after the last upload. The host can then run only one micro-batch ahead.",
            partial(train, wait=True),
            [PLAIN],
            **ON_A_CARD,
        ),
        control(
            "pageable",
            "An upload from ordinary memory has read it by the time it returns.",
            partial(train, pinned=False),
            [PLAIN],
            **ON_A_CARD,
        ),
    ],
)
