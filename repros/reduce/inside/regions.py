"""Which checkpoints, DDP forwards and `with` blocks a statement is within."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from repros.reduce.program import Code
from repros.watch.api import Watch, in_function_forward, torch_since

_DEVICES = "cpu", "cuda"
_AT_FIRST: dict[str, Any] = {"cpu": None, "cuda": None, "gradients": True, "hooks": False}
# What the job's own hooks do is not known, but any turn autograd's version check off.
_HOOKS = Code("lambda saved: saved.detach()"), Code("lambda saved: saved")
Opening = Callable[[str, tuple[Any, ...], dict[str, Any]], int]


class _Region(NamedTuple):
    opener: int
    sets: dict[str, Any]
    key: object = None  # what will close it. A `with` has none: it ends once its setting no longer holds


def _autocast(device: str) -> torch.dtype | None:
    if torch_since("2.4"):
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


class Regions:
    def __init__(self, watch: Watch, open_with: Opening) -> None:
        self._watch, self._open_with = watch, open_with
        self._stack: list[_Region] = []

    def _state(self) -> dict[str, Any]:
        return _AT_FIRST | {name: value for each in self._stack for name, value in each.sets.items()}

    @property
    def openers(self) -> tuple[int, ...]:
        return tuple(each.opener for each in self._stack)

    @property
    def will_have_gradients(self) -> bool:
        """In a Function's forward they are off, and yet its results get a history."""
        return bool(self._state()["gradients"])

    def follow(self) -> None:
        """Open and close `with` blocks until they give this thread's state."""
        gradients = self.will_have_gradients if in_function_forward() else torch.is_grad_enabled()
        now = {each: _autocast(each) for each in _DEVICES} | {
            "gradients": gradients,
            "hooks": self._watch.has_user_hooks(),
        }
        inner = max((at + 1 for at, each in enumerate(self._stack) if each.key is not None), default=0)
        for at, each in enumerate(self._stack[inner:], inner):
            if not each.sets.items() <= now.items():
                del self._stack[at:]
                break
        for name, value in now.items():
            if value != self._state()[name]:
                self._stack.append(_Region(self._open(name, value), {name: value}))

    def _open(self, name: str, value: Any) -> int:
        if name == "hooks":
            return self._open_with("torch.autograd.graph.saved_tensors_hooks", _HOOKS, {})
        if name == "gradients":
            return self._open_with("torch.enable_grad" if value else "torch.no_grad", (), {})
        if value is None:
            return self._open_with("torch.autocast", (name,), {"enabled": False})
        cache = {} if torch.is_autocast_cache_enabled() else {"cache_enabled": False}
        return self._open_with("torch.autocast", (name,), {"dtype": Code(str(value)), **cache})

    def enter(self, opener: int, key: object) -> None:
        self._stack.append(_Region(opener, {}, key))

    def leave(self, key: object) -> int | None:
        """Gives its opener."""
        at = next((at for at, each in enumerate(self._stack) if each.key == key), len(self._stack))
        left, self._stack[at:] = self._stack[at:], []
        return left[0].opener if left else None
