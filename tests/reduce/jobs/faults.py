"""A training job. Its argument names the one fault that it has."""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

(FAULT,) = sys.argv[1:]
torch.manual_seed(0)


class Scale(torch.autograd.Function):
    """Private words."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.spare = nn.Linear(12, 12), nn.Linear(12, 12) if FAULT == "unused" else None
        self.register_buffer("gain", torch.full((12,), 0.731))

    def forward(self, x, modulation):
        hidden = self.mix(x * modulation[0] + modulation[1]).sigmoid()
        if FAULT in ("operator", "in-a-checkpoint", "hooks"):
            hidden += x
        if FAULT == "function":
            hidden = Scale.apply(hidden, self.gain)
            self.gain.mul_(0.5)
        return hidden * hidden


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.modulation = nn.Embedding(50, 12), nn.Linear(12, 24)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(12, 5)

    def forward(self, ids):
        with torch.set_grad_enabled(FAULT != "no-grad"):
            x = self.words(ids)
        modulation = self.modulation(x.tanh()).chunk(2, -1)
        for block in self.blocks:
            if FAULT in ("tuple", "in-a-checkpoint"):
                x = checkpoint(block, x, modulation, use_reentrant=FAULT == "tuple")
            else:
                x = block(x, modulation)
        if FAULT == "sqrt":
            x = (x - 0.25).relu().sum(-1, keepdim=True).mul(ids[..., None] > 9).sqrt() + x
        if FAULT == "overflow":
            x = (x * 90).half().exp().float()
        return self.head(x.mean(1) if FAULT != "shapes" else x.flatten(1))


model = net = Net()
if FAULT == "unused":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), 0.03, fused=FAULT == "fused")
samples = torch.utils.data.TensorDataset(torch.randint(50, (96, 7)), torch.randint(5, (96,)))
if FAULT == "label":
    samples.tensors[1][40] = 17
for ids, labels in torch.utils.data.DataLoader(samples, 8):
    optimizer.zero_grad()
    with torch.autograd.graph.save_on_cpu() if FAULT == "hooks" else contextlib.nullcontext():
        logits = model(ids)
    loss = F.cross_entropy(logits.detach() if FAULT == "detach" else logits, labels)
    if FAULT == "data":
        net.head.weight.data.mul_(0.5)
    if FAULT == "foreach":
        with torch.no_grad():
            torch._foreach_mul_(list(net.parameters()), 0.99)
    loss.backward(retain_graph=FAULT in ("optimizer", "fused"))
    optimizer.step()
    if FAULT in ("optimizer", "fused", "twice"):
        logits.square().mean().backward()
