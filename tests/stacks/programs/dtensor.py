"""Tensor parallel layers whose activations stay DTensors, in a checkpoint."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.up(x).sigmoid()  # SAVED
        if "planted" in sys.argv:
            hidden *= 2  # WRITE
        return self.down(hidden)


dist.init_process_group("gloo")
torch.manual_seed(0)
plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
model = parallelize_module(Block(), init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    loss = checkpoint(model, torch.randn(4, 4), use_reentrant=False).square().mean()
    loss.backward()
    optimizer.step()
value = loss.item()
if dist.get_rank() == 0:
    print("loss", value)
dist.barrier()
dist.destroy_process_group()
