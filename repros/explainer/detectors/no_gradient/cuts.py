"""Where values went on to the loss and left their history behind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from repros import compat
from repros.explainer.runtime.flow import Made, ancestry
from repros.explainer.runtime.sites import Site

# The surest first. Nobody means the first two.
HOWS = "checkpoint", "autocast", "no_grad", "detach", "rewrapped", "left", "integer", "operator"
_BY_OP = {
    "detach": "detach",
    "data": "detach",
    "rewrapped": "rewrapped",
    "item": "left",
    "tolist": "left",
    "numpy": "left",
}


class Cut(NamedTuple):
    how: str
    site: Site | None
    made: Made  # the first tensor without history
    parameters: frozenset[int]

    @property
    def is_never_meant(self) -> bool:
        return self.how in HOWS[:2]


def _how(made: Made) -> tuple[str, Site | None] | None:
    context = made.context
    if made.op in _BY_OP:
        return _BY_OP[made.op], made.site
    if made.op is None or context is None or made.is_attached:
        return None
    if context.grad_off:
        return "no_grad", context.grad_off
    if context.reentrant and context.reentrant.is_cut_off:
        return "checkpoint", context.reentrant.site
    if not made.is_float:
        return "integer", made.site
    if context.in_function:  # its result gets a history afterwards
        return None
    if not context.has_grad:
        return "no_grad", made.site
    return ("operator", made.site) if any(each.is_attached for each in made.parents) else None


def _cached_casts(lineage: Sequence[Made]) -> set[Made]:
    """Copies of weights that autocast made under no_grad, and handed out again with gradients on."""
    if compat.torch_since("2.11"):
        return set()
    readers = [each for each in lineage if each.context and each.context.has_grad and each.context.in_autocast]
    casts = [each for reader in readers for each in reader.parents if each.op == "aten._to_copy.default"]
    return {each for each in casts if each.context and each.context.in_autocast and each.context.grad_off}


def behind(roots: Sequence[Made]) -> tuple[list[Cut], set[int]]:
    """Each cut with the leaves that it is the nearest to, and the leaves that `roots` reach with no cut."""
    lineage = ancestry(roots, stop_at=lambda made: made.is_update)
    cached = _cached_casts(lineage)
    cut_at: dict[tuple[str, object], list[tuple[Made, Site | None]]] = defaultdict(list)
    for made in lineage:
        if found := _how(made):
            how, site = found
            cut_at["autocast" if made in cached else how, site and site[:2]].append((made, site))
    all_cut = {made for group in cut_at.values() for made, _ in group}

    def leaves(starts: Sequence[Made]) -> set[int]:
        reached = ancestry(starts, stop_at=lambda made: made.is_update or made in all_cut)
        return {each.parameter for each in reached if each.parameter is not None}

    cuts = []
    for (how, _), group in cut_at.items():
        if parameters := leaves([parent for made, _ in group for parent in made.parents]):
            cuts.append(Cut(how, group[0][1], group[0][0], frozenset(parameters)))
    return sorted(cuts, key=lambda cut: (HOWS.index(cut.how), -cut.made.order)), leaves(roots)
