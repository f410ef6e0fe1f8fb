"""Random small programs, sound or not, give the same values, errors and warnings with and without `explain`."""

import collections
import contextlib
import random
import re
import warnings

import pytest
import torch
import torch.utils.checkpoint

import repros

# `a` and `b` are earlier results, and `new` is the line's own. `w` is the optimizer's parameter.
LINES = """
new = a * b
new = a @ b.t()
new = a.exp()
new = a.sigmoid() * w
new = 2.5 ** a
new = a.log()
new = a[1:]
new = a.t()
new = a[:1, :1].std() * b
new = a.detach()
new = a.data
new = torch.tensor(a)
new = torch.nn.Parameter(a)
new = a.as_subclass(Tagged)
new = torch.dropout(a, 0.5, True)
new = torch.rand_like(a) * b
new = torch.from_numpy(a.detach().numpy())
new = torch.from_numpy(a.numpy())
new = torch.tensor(a.tolist())
new = a * a.sum().item()
new = Square.apply(a)
new = norm(a)
new = torch.utils.checkpoint.checkpoint(lambda x: (x * b).sin(), a, use_reentrant=False)
new = torch.utils.checkpoint.checkpoint(lambda x: torch.dropout(x, 0.5, True) * w, a, use_reentrant=True)
new = torch.autograd.grad(a.sum(), w, create_graph=True)[0]
new = torch.func.grad(lambda x: x.sin().sum())(a.detach())
new = torch.vmap(torch.mul)(a, b)
new = a.grad
with torch.no_grad(): new = a * b
with torch.inference_mode(): new = a + 1
with torch.autocast("cpu"): new = (a @ w).float()
with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x): new = a.tanh() * b
a.mul_(2)
a.relu_()
a += b
a[0] = 1
a.data.add_(1)
a.data = torch.ones_like(a)
torch.add(a.detach(), 1, out=torch.ones(1))
new = a * 1; new.register_hook(lambda gradient: gradient.clone().clamp_(-1, 1))
a.retain_grad()
a.sum().backward()
a.sum().backward()
(a * b).sum().backward(retain_graph=True)
a.backward()
optimizer.step()
optimizer.zero_grad()
torch.nn.utils.clip_grad_norm_([w], 0.1)
""".strip().splitlines()


class Tagged(torch.Tensor):
    pass


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def described(value):
    if not isinstance(value, torch.Tensor):
        return value
    try:
        gradient = value.grad if value.is_leaf else None
    except RuntimeError as error:  # some views refuse once their base has been written to
        return str(error)
    return type(value), value.requires_grad, value.dtype, repr(value.tolist()), described(gradient)


def run(seed):
    """Each line, with what it raised and warned of, and at the end every tensor and the generator's state."""
    pick, log = random.Random(seed), []
    torch.manual_seed(seed)
    w = torch.nn.Parameter(torch.randn(3, 3))
    names = {**globals(), "w": w, "optimizer": torch.optim.Adam([w]), "norm": torch.nn.BatchNorm1d(3)}
    tensors = [w, w * 2, torch.randn(3, 3)]
    for number in range(1, 31):
        line = pick.choice(LINES)
        scope = names | {"a": pick.choice(tensors[-4:]), "b": pick.choice(tensors), "__name__": __name__}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                error = exec(compile("\n" * number + line, "<program>", "exec"), scope)
            except Exception as raised:
                error = type(raised), re.sub("0x[0-9a-f]+", "", str(raised))
        log.append((line, error, [(each.category, str(each.message), each.filename, each.lineno) for each in caught]))
        tensors += [scope["new"]] if isinstance(scope.get("new"), torch.Tensor) else []
    return log, list(map(described, tensors)), torch.get_rng_state().tolist()


SWEEPS = [pytest.param(range(first, first + 700), marks=pytest.mark.sweep) for first in range(200, 3000, 700)]


@pytest.fixture
def warn_always():
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


@pytest.mark.parametrize("seeds", [range(200), *SWEEPS], ids=str)
def test_random_programs_give_the_same_values_errors_and_warnings(seeds, warn_always):
    seen = collections.Counter()
    for seed in seeds:
        outcomes = []
        for context in (contextlib.nullcontext(), repros.explain(quiet=True, closely="all" if seed % 2 else None)):
            with context:
                outcomes.append(run(seed))
        plain, watched = outcomes
        for ours, theirs in zip(watched[0], plain[0], strict=True):
            if "of AsStrided" in str(ours[1]):  # of an in-place operator on a view, only torch can see the node's name
                ours, theirs = (re.sub(r"output 0 of \w+", "", str(each)) for each in (ours, theirs))
            assert ours == theirs, f"seed {seed}"
        assert watched[1:] == plain[1:], f"seed {seed}"
        seen.update("raised" if error else "warned" if caught else "ran" for _, error, caught in plain[0])
    assert seen["ran"] > 2 * seen["raised"] and min(seen.values()) > len(seeds)
