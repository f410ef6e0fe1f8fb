"""A second training job, for the faults that need other layers or losses. Its argument names the one that it has."""

import math
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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
        self.norm, self.state = nn.BatchNorm1d(7) if FAULT == "statistics" else None, None

    def forward(self, ids):
        x, state = self.rnn(self.words(ids), self.state)
        if FAULT == "segment":
            x = checkpoint(lambda y: y.relu_() * 2, x + 1, use_reentrant=True)
        if FAULT in ("residual", "reentrant-residual"):
            x = x + 1
            x += checkpoint(torch.tanh, x, use_reentrant=FAULT != "residual")
        if FAULT == "scale":
            scale = torch.rand(12)
            x = checkpoint(lambda y: y * scale, x, use_reentrant=False)
            scale.mul_(2)
        if FAULT == "closure":
            x = checkpoint(lambda y: y.tanh().tanh().tanh() * state[0][0, :, None], x, use_reentrant=True)
        if FAULT == "statistics":
            x = self.norm.eval()(x) + self.norm.train()(x)
        self.state = state if FAULT == "carried" else None
        x, _ = self.attention(x, x, x, key_padding_mask=ids == 0)
        if FAULT == "own-backward":
            x = Root.apply((x * (ids[..., None] > 9)).abs())
        return self.head(x)


def spoilt(x):
    return x.sigmoid().add_(1)


def transformed(_):
    return torch.rand(1, 6).sub_(torch.rand(3, 1))


if FAULT == "worker":
    list(torch.utils.data.DataLoader(range(4), collate_fn=transformed, num_workers=1))
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=FAULT == "low-rate")
for step in range(4):
    ids, offsets = torch.randint(1, 50, (8, 7)), torch.randn(8, 7, 1)
    if step == 2:
        ids[3] = {"empty-row": 0, "too-large": 731337}.get(FAULT, 1)
    if step == 2 and FAULT == "bad-data":
        offsets = torch.tensor([[math.nan]] * 7)
    if step == 2 and FAULT == "grown":
        optimizer.state[model.words.weight]["exp_avg"] = torch.zeros(40, 12)
    optimizer.zero_grad()
    scores = model(ids) + offsets
    if FAULT == "where":
        roots = scores.sqrt() * 2
        scores = torch.where(scores > 0, roots, 0)
    if FAULT == "no-rows":
        scores = scores[ids > 99]
    if FAULT == "compiled":
        scores = torch.compile(spoilt, backend="aot_eager")(scores)
    if FAULT == "slope":
        (scores,) = torch.autograd.grad(scores.tanh().sum(), model.head.bias)
    loss = scores.square().mean()
    if FAULT == "next-batch":
        ids.data.copy_(torch.randint(1, 50, (8, 7)))
    if FAULT == "computed":
        scores.data.div_(0.731337)
    if FAULT == "item":
        loss = torch.tensor(loss.item(), requires_grad=True)
    if FAULT == "list":
        loss = torch.tensor([loss, loss], requires_grad=True).mean()
    loss.backward(retain_graph=FAULT in ("low-rate", "stepped"))
    if FAULT == "by-hand":
        model.head.weight -= model.head.weight.grad
    if FAULT == "stepped":
        torch.optim.SGD(model.rnn.parameters(), 0.1).step()
    else:
        optimizer.step()
    if FAULT in ("low-rate", "stepped"):
        scores.mean().backward()
