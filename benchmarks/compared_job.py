"""The job that benchmarks/compare.py runs. It writes its median step time and its peak memory to a file."""

from __future__ import annotations

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
import torchvision
from torch import nn


def transformer(layers: int) -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), layers)


def resnet(blocks: int) -> nn.Module:
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [blocks] * 4)


MODELS = {
    "resnet18": (lambda: resnet(2), (8, 3, 64, 64)),
    "resnet18-x10": (lambda: resnet(19), (8, 3, 64, 64)),
    "transformer": (lambda: transformer(6), (4, 32, 128)),
    "transformer-x10": (lambda: transformer(60), (4, 32, 128)),
}

name, device, figures = sys.argv[1:]
torch.manual_seed(0)
build, shape = MODELS[name]
model = build().to(device)
optimizer, times = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), []
for _ in range(20):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = (model(torch.randn(shape, device=device)) - 1).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    times.append(time.perf_counter() - start)
peak = (
    torch.cuda.max_memory_allocated() if device == "cuda" else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
)
Path(figures).write_text(json.dumps([statistics.median(times), peak]))
