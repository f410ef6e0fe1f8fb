"""A random sound program gets no word. With one fault of a random kind planted in it, the planted line is named."""

import random
import runpy

import pytest

from repros import compat
from tests.explainer.marks import assert_quiet, watch
from tests.explainer.ranks import on_ranks

pytestmark = pytest.mark.slow

PROGRAM = """
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from tests.explainer.marks import Descent

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.LayerNorm(6)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range({count}))
        self.calls, self.kept = 0, None

    def forward(self, x):
        x = self.first(x)
        {layers}
        return self.last(self.norm(x))

net = Net()
model = {model}
optimizer = Descent(model.parameters())
scaler = {scaler}
{setup}
for step in range(3):
    optimizer.zero_grad()
    for _ in range({passes}):
        batch = torch.randn(5, 6)
        {forward}
        loss = (out - batch).square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
    {before_step}
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
{end}
"""
# `L` stands for the line's own layer.
LAYERS = [
    "x = L(x).tanh()",
    "x = x + nn.functional.gelu(L(x))",
    "x = nn.functional.dropout(L(x), 0.2)",
    "x = (L(x) @ x.t() + torch.full((5, 5), -torch.inf).triu(1)).softmax(-1) @ x",
    "x = L(x) * (x > 0) + x.detach().mean()",
    "x = torch.cat(L(x).chunk(2, 1)[::-1], 1)",
    "x = checkpoint(lambda y: nn.functional.dropout(L(y)).sin(), x, use_reentrant=False)",
    "x = checkpoint(L, x, use_reentrant=True)",
    "x = L(x).relu_() + torch.where(x > 0, x.detach().log(), 0)",
]
COUNTED = "setattr(self, 'calls', self.calls + 1) or self.calls"
GROWN = "net.last = nn.Sequential(net.last, nn.Linear(6, 6)); optimizer = Descent(model.parameters())"
# Each kind's faults: the slot, and what goes there.
FAULTS = {
    "no-gradient": [("layers", "x = x.detach().requires_grad_()"), ("layers", "x = x.data.requires_grad_()")],
    "graph-reused": [("layers", "self.kept = x = x.sin() + (0 if self.kept is None else self.kept)")],
    "recompute-differs": [("layers", f"x = checkpoint(lambda y: (y * ({COUNTED})).sin(), x, use_reentrant=False)")],
    "non-finite": [("layers", "x = (x - 1000).log()"), ("layers", "x = x + (x - x).square().sqrt()")],
    "scaled-gradients": [("before_step", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)")],
    "not-optimized": [("setup", "net.last = nn.Linear(6, 6)")],
    "ready-twice": [("layers", "x = checkpoint(self.last, x, use_reentrant=True)")],
    "ranks-differ": [("forward", "out = model.module(batch)"), ("setup", GROWN)],
    "collective-mismatch": [("before_step", "dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))")],
}
DISTRIBUTED = "ready-twice", "ranks-differ", "collective-mismatch"
CPU_HAS_SCALER = compat.torch_since("2.3")


def program(seed, is_planted):
    chance = random.Random(seed)
    kind = chance.choice([each for each in FAULTS if CPU_HAS_SCALER or each != "scaled-gradients"])
    slot, fault = chance.choice(FAULTS[kind])
    count = chance.randint(1, 6)
    layers = [chance.choice(LAYERS).replace("L", f"self.layers[{at}]") for at in range(count)]
    has_scaler = kind == "scaled-gradients" or (chance.random() < 0.3 and CPU_HAS_SCALER)
    slots = {
        "model": "DistributedDataParallel(net)" if kind in DISTRIBUTED else "net",
        "scaler": "torch.amp.GradScaler('cpu')" if has_scaler else "None",
        "passes": chance.randint(1, 2),
        "forward": "out = model(batch)",
        "end": "dist.barrier()" if kind in DISTRIBUTED else "",
        "setup": "",
        "before_step": "",
    }
    at = chance.randint(0, count)
    if is_planted and slot == "layers":
        layers.insert(at, f"{fault}  # PLANTED")
    elif is_planted:
        slots[slot] = f"{fault}  # PLANTED"
    return kind, PROGRAM.format(count=count, layers="\n        ".join(layers), **slots)


def run_on_rank(_, path):
    runpy.run_path(path)


def explained(kind, text, path):
    path.write_text(text)
    return on_ranks(run_on_rank, str(path), timeout=4) if kind in DISTRIBUTED else watch(runpy.run_path, str(path))


FIRST_OF_EACH_KIND = {program(seed, is_planted=True)[0]: seed for seed in reversed(range(40))}.values()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in FIRST_OF_EACH_KIND else pytest.mark.sweep) for seed in range(40)]
)
def test_the_planted_line_is_named(seed, tmp_path):
    assert_quiet(explained(*program(seed, is_planted=False), tmp_path / "sound.py"))
    kind, text = program(seed, is_planted=True)
    explanation = explained(kind, text, tmp_path / "planted.py")
    told = explanation.findings + explanation.warnings
    assert [each["kind"] for each in told] == [kind], f"{explanation}\n{text}"
    assert "# PLANTED" in told[0]["places"][0]["source"], f"{explanation}\n{text}"


def test_the_seeds_reach_every_kind():
    unreached = set(FAULTS) - {program(seed, is_planted=True)[0] for seed in range(40)}
    assert unreached == (set() if CPU_HAS_SCALER else {"scaled-gradients"})
