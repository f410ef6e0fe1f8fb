"""A compiled Function is given one tensor twice, of which torch 2.11 loses one gradient."""

import torch
from torch import nn


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        return left * right

    @staticmethod
    def backward(ctx, gradient):
        left, right = ctx.saved_tensors
        return gradient * right, gradient * left


class Square(nn.Module):
    def forward(self, x):
        return Product.apply(x, x)


torch.manual_seed(0)
model = torch.compile(nn.Sequential(nn.Linear(5, 9), Square(), nn.Linear(9, 1)), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 5)).square().mean().backward()
    optimizer.step()
