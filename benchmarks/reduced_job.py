"""The job that benchmarks/reduce.py runs. A layer in the middle of its model overwrites what it has saved."""

from __future__ import annotations

import sys

import torch
from torch import Tensor, nn


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        gate *= x
        return gate


name, depth, device = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if name == "ResNet-18":
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [2 * depth] * 4)
    model.layer2[depth].relu, batch = Gate(), torch.randn(8, 3, 64, 64)
else:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=4 * depth, n_embd=128, n_head=4, vocab_size=1000))
    model.transformer.h[2 * depth].mlp.act, batch = Gate(), torch.randint(1000, (4, 32))
optimizer = torch.optim.AdamW(model.to(device).parameters())
for _ in range(10):
    optimizer.zero_grad()
    output = model(batch.to(device))
    getattr(output, "logits", output).square().mean().backward()
    optimizer.step()
