"""Random programs of views, saves and one planted write, judged by what really happens to them."""

import collections
import contextlib
import random

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

VIEWS = ["{}[1:]", "{}[:-1]", "{}[::2]", "{}.t()", "{}[:, :2]", "{}[:, -1:]", "{}.view_as({})", "{}.detach()"]
SAVES = [
    "{}.sin()",
    "{}.sigmoid()",
    "{}.relu()",
    "{}.tanh()",
    "{} * {}",
    "{} + 1",
    "{}.abs()",
    "{} @ {}.t()",
    "{}.clone()",
]
WRITES = [
    "{}.add_(0.75)",
    "{} *= -2",
    "{} *= 1",
    "{}[:1] = 3",
    "{}[:, -1:] += 1",
    "{}.data.mul_(3)",
    "{}.data.sub_(0.5)",
    "{}.data[:1] = -1",
    "{}.data.clamp_(min=-1e9)",
    "{}.detach().neg_()",
    "torch.add({}.detach(), 1, out={}.detach())",
    "torch._foreach_add_([{}.detach()], 1)",
]


def generate(seed):
    """The program's lines, and the number of the line that writes."""
    pick = random.Random(seed)
    lines, length = ["def program(x):", "    v0 = x * 1"], pick.randint(3, 7)
    names, planted = ["v0"], pick.randrange(1, length)
    for step in range(length):
        source = pick.choice(names)
        if step == planted:
            lines.append("    " + pick.choice(WRITES).replace("{}", source))
            line = len(lines)
        else:
            names.append(f"v{len(names)}")
            lines.append(f"    {names[-1]} = " + pick.choice(pick.choice([VIEWS, SAVES])).replace("{}", source))
    lines.append("    return " + " + ".join(f"({name} * 0.5).cos().sum()" for name in names))
    return lines, line


def gradient(program, how):
    x = torch.linspace(-0.9, 1.3, 36, dtype=torch.float64).view(6, 6).requires_grad_()
    hooks = {
        # Copying each tensor as it is saved makes every write out of place, as far as backward can tell.
        "reference": saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t),
        "hooks": saved_tensors_hooks(torch.Tensor.detach, lambda t: t),
    }
    with hooks.get(how, contextlib.nullcontext()):
        loss = checkpoint(program, x, use_reentrant=how == "reentrant") if "reentrant" in how else program(x)
    loss.backward()
    return x.grad


@pytest.mark.parametrize("programs", [50, pytest.param(250, marks=pytest.mark.sweep)])
def test_the_planted_write_is_named_exactly_when_it_does_harm(programs, explained):
    seen = collections.Counter()
    for seed in range(programs):
        lines, line = generate(seed)
        namespace = {"torch": torch}
        exec(compile("\n".join(lines), f"<program {seed}>", "exec"), namespace)
        program = namespace["program"]
        right = gradient(program, "reference")
        for how in ("plain", "hooks", "reentrant", "non-reentrant"):
            try:
                plain = gradient(program, how)
                outcome = "harmless" if torch.allclose(plain, right, rtol=1e-12, atol=1e-12) else "silent"
            except RuntimeError:
                outcome = "loud"
            watched = []
            findings, error = explained(lambda: watched.append(gradient(program, how)))  # noqa: B023
            context = f"seed {seed}, {how}, {outcome}:\n" + "\n".join(lines)
            assert (type(error) is RuntimeError) if outcome == "loud" else torch.equal(watched[0], plain), context
            blamed = {finding["write"]["line"] for finding in findings}
            assert blamed == (set() if outcome == "harmless" else {line}), context
            assert any(not finding["silent"] for finding in findings) == (outcome == "loud"), context
            seen[how, outcome] += 1
    rarest = min(seen[how, outcome] for how in ("plain", "reentrant") for outcome in ("loud", "silent", "harmless"))
    assert rarest >= programs / 50
    assert min(seen["hooks", "silent"], seen["non-reentrant", "silent"]) >= programs / 10
