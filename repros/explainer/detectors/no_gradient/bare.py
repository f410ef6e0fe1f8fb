"""Cuts that show without an optimizer's help: of the whole loss, and of one of its terms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from repros.explainer.detectors.no_gradient import cuts, wording
from repros.explainer.detectors.no_gradient.cuts import Cut
from repros.explainer.reporter import Reporter
from repros.watch.api import TensorRecord, Watch, ancestry, events, history_of, names_of

_FEW, _PATIENCE = 3, 10  # backward passes


class WholeLoss:
    """Where no optimizer steps, a cut may be a teacher's. It is not if no weight at all gets a gradient."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._is_cleared, self._passes = watch, False, 0
        self._first: tuple[Reporter, wording.NoGradient] | None = None
        watch.on(events.OptimizerStep, self._stepping)
        watch.on(events.Closing, lambda _: self._tell(1 if self._first and not self._first[1].is_warning else _FEW))

    def _stepping(self, _: events.OptimizerStep) -> None:
        self._is_cleared = True

    def backward(self, start: events.BackwardStart, roots: Sequence[TensorRecord], found: Sequence[Cut]) -> None:
        if self._is_cleared:
            return
        reporter = Reporter(self._watch)
        is_bare = all(isinstance(each, Tensor) and history_of(each) is None for each in start.roots)
        ends = [each for each in ancestry(roots, stop_at=_is_leaf) if _is_leaf(each) and each.is_attached]
        is_cut = bool(found and ends) and (is_bare or all(_comes_from_a_model(each) for each in ends))
        if not start.accumulates or not is_cut:
            self._is_cleared = True
        elif starved := names_of(found[0].parameters):
            self._first = self._first or (
                reporter,
                wording.of_cuts(found[:1], starved, start.site, is_warning=not is_bare),
            )
            self._passes += 1
            self._tell(_PATIENCE)

    def _tell(self, least: int) -> None:
        if self._first and not self._is_cleared and self._passes >= least:
            self._is_cleared = True
            self._first[0].report(self._first[1])


def _is_leaf(made: TensorRecord) -> bool:
    return made.parameter is not None or not made.is_attached


def _comes_from_a_model(leaf: TensorRecord) -> bool:
    return any(names_of(cut.parameters) for cut in cuts.behind([leaf])[0])


class Terms:
    """A term with no history changes the loss that is printed, and trains nothing."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._passes = watch, Counter[object]()

    def backward(
        self,
        start: events.BackwardStart,
        roots: Sequence[TensorRecord],
        exits: Sequence[TensorRecord],
        reached: set[int],
    ) -> None:
        """If none of its parameters gets any gradient, they are told of by themselves."""
        found = cuts.of_terms(roots, exits)
        for cut in [] if found or not exits else cuts.of_numbers(roots, exits):
            self._watch.note(wording.of_number(cut))
        for cut in found:
            line = cut.site and cut.site[:2]
            self._passes[line] += bool(cut.parameters & reached)
            if self._passes[line] == _FEW and (names := names_of(cut.parameters)):
                Reporter(self._watch).report(wording.of_term(cut, names, start.site))
