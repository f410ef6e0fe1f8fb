"""DDP has raised because some parameters got no gradient."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from repros.base.messages import UNREDUCED
from repros.base.text import listed
from repros.explainer.detectors.no_gradient.wording import NoGradient, starved
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Change,
    NamedParameter,
    Site,
    TensorRecord,
    Watch,
    changes_to,
    events,
    full_names,
    named_parameters,
    place,
    wrapping_of,
)

_INDICES = re.compile(r"did not receive grad for rank \d+:([ \d]+)")
_CHANGES = {  # the cause and the fix
    "frozen": (
        "They were frozen after DDP was built.",
        "Freeze them before DDP is built, or build DDP again afterwards. If they train in some steps only, pass "
        "find_unused_parameters=True.",
    ),
    "converted": (
        "They got another dtype or device after DDP was built, which drops the hooks by which it hears of gradients.",
        "Convert the model before DDP is built. find_unused_parameters=True does not help.",
    ),
    "replaced": (
        "They were taken out of the model after DDP was built.",
        "Change the model before DDP is built. find_unused_parameters=True would only silence DDP, and what took "
        "their place would not be averaged.",
    ),
}


class Unreduced:
    """`tell_cuts` is given the parameters' ids, and says whether it has blamed a cut."""

    def __init__(self, watch: Watch, tell_cuts: Callable[[set[int]], bool]) -> None:
        self._watch, self._flow, self._tell_cuts = watch, watch.follow(), tell_cuts
        self._has_ddp = False
        self._reporter: Reporter | None = None  # of the latest backward
        watch.on(events.DdpForward, self._ddp_forward)
        watch.on(events.BackwardStart, self._backward_start)

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None and self._has_ddp:
            self._reporter = Reporter(self._watch)

    def _ddp_forward(self, event: events.DdpForward) -> None:
        self._has_ddp = True
        if event.error is None or UNREDUCED not in (message := str(event.error)):
            return
        wrapping, indices = wrapping_of(event.ddp), _INDICES.search(message)
        positions = set(map(int, indices[1].split() if indices else ()))
        idle = {key for at, key in enumerate(wrapping.reduced) if at in positions}
        reporter = self._reporter or Reporter(self._watch)
        paths = full_names(type(event.ddp.module).__name__, wrapping.names)
        changed: dict[tuple[str, object], tuple[Change, list[str]]] = {}
        for key, change in changes_to(event.ddp).items():
            if key in idle and change.how in _CHANGES:
                idle.remove(key)
                changed.setdefault((change.how, change.site and change.site[:2]), (change, []))[1].append(paths[key])
        for change, names in changed.values():
            reporter.report(_of_change(change, names, self._watch.here()))
        if (idle or not changed) and not self._tell_cuts(idle):
            unused = [each for key, each in named_parameters().items() if key in idle]
            uses = [each for each in self._flow.uses(idle) if each.context and each.context.in_ddp]
            reporter.report(_of_unused(unused, uses[-1] if uses else None, self._watch.here()))


def _of_change(change: Change, parameters: Sequence[str], forward: Site | None) -> NoGradient:
    cause, advice = _CHANGES[change.how]
    return NoGradient(
        silent=False,
        at=[(change.how, place(change.site)), ("forward", place(forward))],
        parameters=parameters,
        cause=f"DDP waits for a gradient of {listed(parameters)}. {cause}",
        advice=advice,
        case="ddp-unused-parameter",
    )


def _of_unused(unused: Sequence[NamedParameter], use: TensorRecord | None, forward: Site | None) -> NoGradient:
    parameters = [each.name for each in unused]
    why = "What was made from them did not reach the loss." if use else "No use of them that reaches the loss was seen."
    at = [("used", place(use.site) if use else None), ("made", place(unused[0].added) if unused else None)]
    return NoGradient(
        silent=False,
        at=[*at, ("forward", place(forward))],
        parameters=parameters,
        cause=f"DDP waits for a gradient of every parameter. {starved(parameters)} {why}",
        advice="If they are used in some steps only, pass find_unused_parameters=True. If they are never to train, "
        "freeze them before DDP is built. If they are to train in every step, make their output reach the loss: the "
        "flag would only hide that they do not.",
        case="ddp-unused-parameter",
    )
