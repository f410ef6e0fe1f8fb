"""In every step, compare a few of a checkpoint's last results. A difference asks for a close watch.

The checkpoints of one line, such as a model's layers, take turns, so the cost does not grow with their number.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from repros.explainer.detectors.recompute_differs import wording
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Watch, events, tensors_in, unobserved, values, version_of, whole_of

_CANDIDATES, _COMPARED = 8, 3  # of the last results
_LEAST_SHARE = 1 / 256  # of the elements
_NEAR_ZERO = 1 / 16  # of the usual size
_STEPS = 3


@dataclass
class _Run:
    last: deque[tuple[Tensor, int]] = field(default_factory=partial(deque, maxlen=_CANDIDATES))  # with its version
    chosen: list[int] | None = None  # once the forward has ended
    sample: Tensor | None = None
    tolerance: float = 0


def _is_telling(tensor: Tensor, version: int | None) -> bool:
    """A recomputation may stop ahead of a later write. Integers may be a kernel's scratch."""
    has_values = tensor.is_floating_point() or tensor.dtype is torch.bool
    is_made = has_values and not isinstance(whole_of(tensor), torch.nn.Parameter) and values.can_sample(tensor)
    return is_made and (version is None or version == version_of(tensor))


def _share_apart(first: Tensor, again: Tensor, tolerance: float) -> Tensor:
    """Each element goes by its own size, since a mask's are huge, but for those that are near zero."""
    sizes = first.abs()
    limits = sizes.add_(sizes.nan_to_num(0).clamp_(max=1).mean(), alpha=_NEAR_ZERO).mul_(tolerance)
    return again.sub_(first).abs_().gt_(limits).mean()


class Symptoms:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._unexplained: dict[object, str] = {}  # by the checkpoint's line: its note
        self._explained: set[object] = set()  # the close watch has seen these differ, and has judged that
        self._calls: Counter[object] = Counter()  # in this step
        self._turns: dict[object, int] = {}
        watch.on(events.StepEnd, self._step_end)
        watch.on(events.Closed, self._closed)

    def start(self, start: events.CheckpointStart, is_judged: bool) -> None:
        """`is_judged` if the close watch compares it too."""
        checkpoint = start.checkpoint
        if start.recomputing:
            if (run := checkpoint.attached.get(self)) and run.sample is None:  # as when the forward has yet to end
                del checkpoint.attached[self]
        elif not checkpoint.is_cut_off and (line := checkpoint.site and checkpoint.site[:2]) not in self._explained:
            if is_judged or self._calls[line] == self._turns.get(line, 0):
                checkpoint.attached[self] = _Run()
            self._calls[line] += 1

    def _step_end(self, _: events.StepEnd) -> None:
        while self._calls:
            line, calls = self._calls.popitem()
            self._turns[line] = (self._turns.get(line, 0) + 1) % calls

    def saved(self, checkpoint: events.Checkpoint, tensor: Tensor) -> None:
        if run := checkpoint.attached.get(self):
            run.last.append((tensor, version_of(tensor)))

    def end(self, end: events.CheckpointEnd, is_judged: bool) -> None:
        if (run := end.checkpoint.attached.get(self)) is None:
            return
        last = [*run.last, *((each, None) for each in tensors_in([end.outputs]))][-_CANDIDATES:]
        run.last.clear()
        if run.chosen is None:
            run.chosen = [at for at, each in enumerate(last) if _is_telling(*each)][-_COMPARED:]
        tensors = [last[at][0] for at in run.chosen if at < len(last) and values.can_sample(last[at][0])]
        if not tensors or end.has_raised or not self._watch.can_use_tensors():
            return
        with unobserved():
            sample = torch.cat([values.spread(each) for each in tensors if each.device == tensors[0].device]).float()
            if run.sample is None:
                run.sample, run.tolerance = sample, max(map(values.rounding_of, tensors))
            elif sample.shape == run.sample.shape:  # if not, PyTorch raises
                share = _share_apart(run.sample, sample, run.tolerance)
                self._watch.read_later(
                    [share], partial(self._judge, end.checkpoint.site, is_judged, Reporter(self._watch))
                )

    def _judge(self, site: Site | None, is_judged: bool, reporter: Reporter, shares: list[float]) -> None:
        line = site and site[:2]
        if shares[0] <= _LEAST_SHARE or line in self._explained:
            return
        if is_judged or reporter.has_blamed(site):
            self._explained.add(line)
            self._unexplained.pop(line, None)
        else:
            self._unexplained.setdefault(line, wording.of_symptom(site, reporter.step))
            self._watch.watch_closely(_STEPS)
        self._watch.set_pending(self, bool(self._unexplained))

    def _closed(self, _: events.Closed) -> None:
        while self._unexplained:
            self._watch.note(self._unexplained.popitem()[1])
        self._watch.set_pending(self, False)
