"""DDP has raised because some parameters got no gradient."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from repros.base.messages import UNREDUCED
from repros.explainer.detectors.no_gradient.wording import NoGradient, starved
from repros.explainer.places import place
from repros.explainer.reporter import Reporter
from repros.watch.api import NamedParameter, Site, TensorRecord, Watch, WeakMap, events, named_parameters, reduced_by

_INDICES = re.compile(r"did not receive grad for rank \d+:([ \d]+)")


class Unreduced:
    """`tell_cuts` is given the parameters' ids, and says whether it has blamed a cut."""

    def __init__(self, watch: Watch, tell_cuts: Callable[[set[int]], bool]) -> None:
        self._watch, self._flow, self._tell_cuts = watch, watch.follow(), tell_cuts
        self._reduced: WeakMap[Any, list[int]] = WeakMap()
        self._reporter: Reporter | None = None  # of the latest backward
        watch.on(events.DdpBuilt, self._ddp_built)
        watch.on(events.DdpForward, self._ddp_forward)
        watch.on(events.BackwardStart, self._backward_start)

    def _ddp_built(self, event: events.DdpBuilt) -> None:
        self._reduced.put(event.ddp, list(map(id, reduced_by(event.ddp))))

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None and self._reduced:
            self._reporter = Reporter(self._watch)

    def _ddp_forward(self, event: events.DdpForward) -> None:
        if event.error is None or UNREDUCED not in (message := str(event.error)):
            return
        reduced = self._reduced.get(event.ddp) or list(map(id, reduced_by(event.ddp)))
        indices = _INDICES.search(message)
        idle = {reduced[at] for at in map(int, indices[1].split()) if at < len(reduced)} if indices else set()
        if self._tell_cuts(idle):
            return
        unused = [each for key, each in named_parameters().items() if key in idle]
        uses = [each for each in self._flow.uses(idle) if each.context and each.context.in_ddp]
        reporter = self._reporter or Reporter(self._watch)
        reporter.report(_of_unused(unused, uses[-1] if uses else None, self._watch.here()))


def _of_unused(unused: Sequence[NamedParameter], use: TensorRecord | None, forward: Site | None) -> NoGradient:
    parameters = [each.name for each in unused]
    why = "What was made from them did not reach the loss." if use else "No use of them that reaches the loss was seen."
    if unused and not any(each.parameter.requires_grad for each in unused):
        why = "They were frozen after DDP was built."
    at = [("used", place(use.site) if use else None), ("made", place(unused[0].added) if unused else None)]
    return NoGradient(
        silent=False,
        at=[*at, ("forward", place(forward))],
        parameters=parameters,
        cause=f"DDP waits for a gradient of every parameter. {starved(parameters)} {why}",
        advice="Remove or freeze them before DDP is built, or add their output to the loss. "
        "find_unused_parameters=True is right only if they are used in some steps. Otherwise it hides that they "
        "never train, and slows every step.",
        case="ddp-unused-parameter",
    )
