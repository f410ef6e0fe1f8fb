"""What `explain` costs a training step, on the CPU. Run: python benchmarks/explain.py"""

from __future__ import annotations

import contextlib
import gc
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
import torchvision
from measure import Table, seconds
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

import repros

Step = Callable[[], None]
WATCHERS: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "plain": contextlib.nullcontext,
    "explain": partial(repros.explain, quiet=True),
    "anomaly": torch.autograd.detect_anomaly,
}


def training(model: nn.Module, batch: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def resnet() -> Step:
    return training(torchvision.models.resnet18(), torch.randn(8, 3, 64, 64))


def transformer(layers: int = 6) -> Step:
    layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=256, batch_first=True)
    return training(nn.TransformerEncoder(layer, layers), torch.randn(4, 32, 128))


def step_time(table: Table, name: str, step: Step, aim: float) -> None:
    times: dict[str, list[float]] = {watcher: [] for watcher in WATCHERS}
    for _ in range(15):  # taking turns, so that a busy moment costs them all alike
        for watcher, watch in WATCHERS.items():
            with watch():
                step()
                times[watcher] += [seconds(step) for _ in range(5)]
    plain, explain, anomaly = map(statistics.median, times.values())
    baseline = f"plain {plain * 1000:.0f} ms; anomaly mode {anomaly / plain:.2f}x"
    met = explain < anomaly and explain / plain <= aim
    table.row(f"A step of {name}", f"{explain / plain:.2f}x", baseline, f"below anomaly mode, and {aim}x", met)


def growth(watcher: str) -> float:
    """Megabytes that the process gains over 1,000 steps, after 100 to settle."""
    step, sizes = transformer(layers=2), []
    with WATCHERS[watcher]():
        for steps in (100, 1000):
            for _ in range(steps):
                step()
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    return float(sizes[1] - sizes[0])


def held_for_backward(watcher: str, reentrant: bool | None) -> float:
    """Megabytes that a forward leaves allocated. The allocator maps blocks this large singly, so RSS is exact."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(16)))
    batch = torch.randn(160_000, 64, requires_grad=True)
    with WATCHERS[watcher]():
        before = psutil.Process().memory_info().rss
        output = model(batch) if reentrant is None else checkpoint_sequential(model, 4, batch, use_reentrant=reentrant)
        held = psutil.Process().memory_info().rss - before
        output.sum().backward()
    return float(held / 1e6)


def main(table: Table) -> None:
    step_time(table, "ResNet-18", resnet(), 1.1)
    step_time(table, "a small transformer", transformer(), 2)
    plain, watched = growth("plain"), growth("explain")
    table.row("Growth over 1,000 steps", f"{watched:.1f} MB", f"plain {plain:.1f} MB", "flat: 5 MB", watched < 5)
    whole = held_for_backward("explain", None)
    for name, reentrant in {"reentrant": True, "non-reentrant": False}.items():
        plain, watched = held_for_backward("plain", reentrant), held_for_backward("explain", reentrant)
        baseline = f"plain {plain:.0f} MB; no checkpoint {whole:.0f} MB"
        table.row(f"Held with {name} checkpoints", f"{watched:.0f} MB", baseline, "plain + 5%", watched < 1.05 * plain)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Anomaly Detection")
    with Table() as table:
        main(table)
