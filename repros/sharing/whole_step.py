"""For the exported scripts of a case about wrong values, which may lie past the gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from repros.harness.run import Run


class WholeStepRun(Run):
    def __init__(self, *args: Any, tolerance: float = 0.0) -> None:
        super().__init__(*args)
        self.tolerance = tolerance
        self.initial: dict[Tensor, Tensor] = {}
        self.states: dict[Tensor, dict[str, Any]] = {}

    def prepare(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        self.initial.update({p: p.detach().clone() for p in model.to(self.device).parameters()})
        return super().prepare(model, **ddp_options)

    def step(self, optimizer: Any = None, clip: float | None = None) -> None:
        super().step(optimizer, clip)
        self.states.update(optimizer.state if optimizer else {})

    def expect(self, what: str, seen: Tensor, right: Tensor, rounding: float = 0.0) -> None:
        gap, size = (seen.double() - right.double()).masked_fill(seen == right, 0).norm(), right.double().norm()
        assert gap <= self.tolerance * size + rounding, f"{what} is {gap / size:.1%} off"

    def check_updates(self, right: Any) -> None:
        for (name, p), q in zip(self.models.named_parameters(), right.models.parameters(), strict=False):
            if p.grad is not None and q.grad is not None and not q.equal(right.initial.get(q, q)):
                sure = torch.isclose(p.grad.to(q.grad), q.grad, self.tolerance, 0)  # the rest is only rounding
                update, wanted = (p - self.initial.get(p, 0))[sure], (q - right.initial[q])[sure]
                self.expect(f"update of {name}", update, wanted, torch.finfo(p.dtype).eps * p.detach().norm().item())
                for key, value in self.states.get(p, {}).items():
                    if torch.is_tensor(value) and value.shape == p.shape and key in right.states.get(q, ()):
                        self.expect(f"{key} of {name}", value[sure], right.states[q][key][sure])

    def check_buffers(self, *references: Run) -> None:
        for name, seen in self.models.named_buffers():
            choices = [reference.models.get_buffer(name) for reference in references]
            self.expect(name, seen, min(choices, key=lambda each: (each.double() - seen.double()).norm().item()))
