"""DDP marks a parameter ready twice."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from repros.base.messages import READY_TWICE
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Site,
    Watch,
    WeakSet,
    events,
    flow_mark,
    leaves_from,
    names_of,
    parameters_in,
    place,
    wrapping_of,
)

_INDEX = re.compile(r"Parameter at index (\d+)")
_UNSEEN = "DDP looks for unused parameters in the graph of its forward's output, and marks those ready at once."
_CASES = {"hidden": "find-unused-checkpoint", "twice": "ddp-ready-twice"}
_WORDS = {
    "hidden": (
        f"{_UNSEEN} A reentrant checkpoint hides its parameters from that search, and then gives them a gradient.",
        "Pass use_reentrant=False, or turn find_unused_parameters off.",
    ),
    "twice": (
        "A reentrant checkpoint's inner backward accumulates the gradient at once, and DDP reduces it then. The "
        "parameter's other use accumulates again.",
        "Pass use_reentrant=False, or give DDP static_graph=True if every step has the same graph. "
        "find_unused_parameters=True does not help.",
    ),
    "outside": (
        f"{_UNSEEN} This one was used outside that forward, and then got a gradient.",
        "Move the use into the wrapped module's forward, or turn find_unused_parameters off.",
    ),
    "passes": (
        "Two backward passes followed one forward, and both reached it before DDP had finished its reduction.",
        "Add the losses and call backward once. retain_graph=True and find_unused_parameters=True do not help.",
    ),
    "unknown": ("Which use made it ready the first time was not seen.", ""),
}


@dataclass(frozen=True, kw_only=True)
class ReadyTwice(Finding):
    kind = "ready-twice"
    headline = "DDP marked a parameter ready twice"

    parameters: list[str]


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        # The models of the latest forward, and the line of the last backward since, if there has been one.
        self._models: WeakSet[Any] = WeakSet()
        self._earlier: Site | None = None
        self._since = self._last_backward = flow_mark()
        self._recomputed: Site | None = None
        self._failed_in: Site | None = None
        watch.on(events.DdpForward, self._ddp_forward)
        watch.on(events.CheckpointEnd, self._checkpoint_end)
        watch.on(events.BackwardEnd, self._backward_end)

    def _ddp_forward(self, event: events.DdpForward) -> None:
        if self._earlier:
            self._models, self._earlier, self._since = WeakSet(), None, self._last_backward
        self._models.add(event.ddp)

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        if end.recomputing and end.checkpoint.reentrant:
            self._recomputed = end.checkpoint.site

    def _backward_end(self, end: events.BackwardEnd) -> None:
        start = end.start
        if isinstance(end.error, RuntimeError) and READY_TWICE in str(end.error):
            if start.inside is not None:
                self._failed_in = self._failed_in or self._recomputed
            else:
                self._explain(start, str(end.error))
        if start.inside is None:
            self._earlier, self._last_backward = start.site or Site("", 0), flow_mark()
            self._recomputed = self._failed_in = None

    def _culprit(self, start: events.BackwardStart, message: str) -> tuple[Any, int | None]:
        """The model and the parameter's id. The message does not say which model."""
        index = _INDEX.search(message)
        models = list(self._models)
        if len(models) > 1:
            leaves = set(map(id, leaves_from(start.roots)))
            models = [each for each in models if any(id(own) in leaves for _, own in parameters_in(each))]
        if len(models) != 1:
            return None, None
        reduced = wrapping_of(models[0]).reduced
        return models[0], reduced[int(index[1])] if index and int(index[1]) < len(reduced) else None

    def _explain(self, start: events.BackwardStart, message: str) -> None:
        reporter, (ddp, parameter) = Reporter(self._watch), self._culprit(start, message)
        uses = self._flow.uses({parameter}, self._since) if parameter else []
        checkpoints: list[Site | None] = [self._failed_in] if self._failed_in else []
        inside: list[Site | None] = []
        outside: list[Site | None] = []
        for use in uses:
            if use.context and use.context.reentrant:
                checkpoints.append(use.context.reentrant.site)
            elif use.context and use.is_attached and use.context.has_grad:
                (inside if use.context.in_ddp else outside).append(use.site)
        searches = ddp is not None and ddp.find_unused_parameters
        if checkpoints:
            why = "hidden" if searches and not inside else "twice"
            at = [*(("checkpoint", each) for each in checkpoints), *(("used", each) for each in inside + outside)]
        elif self._earlier:
            why, at = "passes", [("earlier", self._earlier)]
        else:
            why, at = "outside" if outside and searches else "unknown", [("used", each) for each in outside]
        by_line = {(role, site[:2]): (role, place(site)) for role, site in at if site}
        named = names_of({parameter})
        cause, advice = _WORDS[why]
        finding = ReadyTwice(
            silent=False,
            at=[*by_line.values(), ("backward", place(start.site))],
            parameters=named,
            cause=f"The parameter is {named[0]}. {cause}" if named else cause,
            advice=advice if advice and uses else f"{advice} {reporter.closely_advice}".strip(),
            case=_CASES.get(why),
        )
        reporter.report(finding)
