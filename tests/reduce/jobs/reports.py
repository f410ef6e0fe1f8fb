"""Ordinary training on the models of three reports."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class UniFormerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dpe = nn.Conv3d(width, width, 3, padding=1, groups=width)
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 4)

    def forward(self, tokens):
        area, clips, frames, width = tokens[1:].shape
        video = tokens[1:].permute(1, 3, 2, 0).reshape(clips, width, frames, 4, 4)
        position = self.dpe(video).view(clips, width, frames, area).permute(3, 0, 2, 1)
        tokens[1:] = tokens[1:] + position
        flat = self.norm(tokens).flatten(1, 2)
        return tokens + self.attention(flat, flat, flat)[0].view_as(tokens)


def uniformer():
    model = nn.Sequential(nn.Linear(3, 32), UniFormerBlock(32), UniFormerBlock(32), nn.Linear(32, 10))
    return model, lambda: F.cross_entropy(model(torch.randn(17, 2, 3, 3))[0].mean(1), torch.randint(10, (2,)))


class PoseGuider(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [(nn.Conv2d(*each, 3, padding=1), nn.BatchNorm2d(each[1]), nn.ReLU()) for each in [(3, 16), (16, 32)]]
        self.conv_layers, self.projection = nn.Sequential(*sum(stages, ())), nn.Conv2d(32, 4, 1)

    def forward(self, poses):
        return self.projection(self.conv_layers(poses))


def poseguider():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(PoseGuider())
    return model, lambda: F.mse_loss(model(torch.randn(2, 3, 16, 16)), model(torch.randn(2, 3, 16, 16)))


def flux2():
    from diffusers import Flux2Transformer2DModel

    model = Flux2Transformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=[4, 4, 4, 4],
    )
    model.enable_gradient_checkpointing(lambda block, *args: checkpoint(block, *args, use_reentrant=True))
    positions, time = torch.arange(6.0)[:, None].expand(6, 4), torch.rand(2)
    inputs = torch.randn(2, 6, 4), torch.randn(2, 6, 32), time, positions, positions, time
    return model, lambda: model(*inputs).sample.square().mean()


model, loss = {each.__name__: each for each in (uniformer, poseguider, flux2)}[sys.argv[1]]()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
