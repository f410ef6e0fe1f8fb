"""A model and an optimizer's step under torch.compile, with a loss outside it."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(inplace=True), nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
forward, step = torch.compile(model, fullgraph=True), torch.compile(optimizer.step, backend="aot_eager")
for _ in range(3):
    optimizer.zero_grad()
    output = forward(torch.randn(4, 4))
    assert "Compiled" in output.grad_fn.name()
    scores = output.sigmoid()  # SAVED
    if "planted" in sys.argv:
        scores.data.mul_(2)  # WRITE
    loss = scores.mean()
    loss.backward()
    step()
print("loss", loss.item())
