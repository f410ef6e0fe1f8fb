"""A second training job, for the faults that need other layers or losses. Its argument names the one that it has."""

import math
import sys

import torch
from torch import nn

(FAULT,) = sys.argv[1:]
LEAST = 0.0
torch.manual_seed(0)


def root(x):
    return (x + LEAST).sqrt() * math.pi


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.dim() == 3, "see /data/private/README"
        ctx.save_for_backward(x)
        return root(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / root(*ctx.saved_tensors)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rnn = nn.Embedding(50, 12, padding_idx=0), nn.LSTM(12, 12, 2, batch_first=True)
        self.attention, self.head = nn.MultiheadAttention(12, 3, batch_first=True), nn.Linear(12, 1)
        self.state = None

    def forward(self, ids):
        x, state = self.rnn(self.words(ids), self.state)
        self.state = state if FAULT == "carried" else None
        x, _ = self.attention(x, x, x, key_padding_mask=ids == 0)
        if FAULT == "own-backward":
            x = Root.apply((x * (ids[..., None] > 9)).abs())
        return self.head(x)


def spoilt(x):
    return x.sigmoid().add_(1)


model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(4):
    ids, offsets = torch.randint(1, 50, (8, 7)), torch.randn(8, 7, 1)
    if step == 2:
        ids[3] = {"empty-row": 0, "too-large": 731337}.get(FAULT, 1)
    if step == 2 and FAULT == "bad-data":
        offsets = torch.tensor([[math.nan]] * 7)
    optimizer.zero_grad()
    scores = model(ids) + offsets
    if FAULT == "where":
        roots = scores.sqrt() * 2
        scores = torch.where(scores > 0, roots, 0)
    if FAULT == "compiled":
        scores = torch.compile(spoilt, backend="aot_eager")(scores)
    if FAULT == "slope":
        (scores,) = torch.autograd.grad(scores.tanh().sum(), model.head.bias)
    loss = scores.square().mean()
    if FAULT == "computed":
        scores.data.div_(0.731337)
    if FAULT == "item":
        loss = torch.tensor(loss.item(), requires_grad=True)
    if FAULT == "list":
        loss = torch.tensor([loss, loss], requires_grad=True).mean()
    loss.backward()
    optimizer.step()
