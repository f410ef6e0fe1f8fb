"""Notice when backward looks for a Python attribute that a saved tensor has lost."""

from __future__ import annotations

import sys
from collections.abc import Collection
from types import FrameType

from torch import Tensor

from repros.explainer import names
from repros.explainer.findings import Finding
from repros.explainer.memory import Span, is_readable, unobserved
from repros.explainer.sites import Site, is_machinery
from repros.explainer.state import State

_GUIDES = {
    "hooks": (
        "Under saved-tensor hooks, backward gets a new tensor object, without the attributes of the one saved.",
        "Keep the value on ctx, have the unpack hook record it in a table that backward reads, or unpack to a "
        "__torch_dispatch__ wrapper subclass.",
    ),
    "non-reentrant": (
        "A non-reentrant checkpoint gives backward a recomputed tensor object, without the original's attributes.",
        "Keep the value on ctx in forward, and read it from there.",
    ),
    "reentrant": (
        "A reentrant checkpoint recomputes from detached copies of its tensor arguments, which have no attributes.",
        "Pass the value as an argument of its own, or use use_reentrant=False.",
    ),
}


class _Tripwire:
    """Sits on the Tensor class, so Python reaches it only when a tensor lacks the attribute itself."""

    def __init__(self, name: str, owner: LostAttributes) -> None:
        self._name, self._owner = name, owner

    def __get__(self, tensor: Tensor | None, kind: type) -> None:
        if tensor is None:
            raise AttributeError(f"type object {kind.__name__!r} has no attribute {self._name!r}")
        self._owner.missed(tensor, self._name, sys._getframe(1))
        raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")


class LostAttributes:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lost: dict[tuple[object, ...], tuple[Span, Site | None, str]] = {}
        self._wired: set[str] = set()
        self._last: Finding | None = None

    def expect(self, tensor: Tensor, attributes: Collection[str], site: Site | None, how: str) -> None:
        """Backward is about to get an alias of `tensor` that lacks `attributes`."""
        if not attributes or not is_readable(tensor):
            return
        span = Span(tensor)
        for name in attributes:
            self._lost[(name, *span.place)] = span, site, how
            if name not in self._wired and not hasattr(Tensor, name):
                self._wired.add(name)
                setattr(Tensor, name, _Tripwire(name, self))

    def missed(self, tensor: Tensor, name: str, asker: FrameType) -> None:
        with unobserved():
            lost = self._lost.get((name, *Span(tensor).place)) if is_readable(tensor) else None
        if lost is None or is_machinery(asker):
            return
        (_, saved_at, how), asked_at = lost, self._state.here()
        if self._state.is_new("attribute-lost", name, asked_at):
            self._last = {
                "kind": "attribute-lost",
                "silent": True,
                "attribute": name,
                "saved": names.place(saved_at),
                "lookup": names.place(asked_at),
                "cause": f"The tensor had `.{name}`. {_GUIDES[how][0]}",
                "advice": _GUIDES[how][1],
                "case": "hook-attributes",
            }
            self._state.report(self._last)

    def raised(self, error: AttributeError) -> None:
        """If the last lookup had no default, it was not silent after all."""
        if self._last and f"has no attribute {self._last['attribute']!r}" in str(error):
            self._state.report({**self._last, "silent": False})

    def clear(self) -> None:
        self._lost.clear()
        self._last = None
        while self._wired:
            delattr(Tensor, self._wired.pop())
