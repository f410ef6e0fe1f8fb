"""For each kind of fault, find the statements that are to blame in a recording, the likeliest first."""

from __future__ import annotations

from collections.abc import Iterator

from repros.explainer.findings import Record
from repros.reduce.faults import Fault, Finder, exactly
from repros.reduce.leads import freed, locating, no_gradient, non_finite, overwritten
from repros.reduce.leads.locating import RAISES
from repros.reduce.program import Program
from repros.reduce.trials import Trials


def exception(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if (end := locating.raiser(program.statements, finding["message"])) and end.raised:
        roots = [maker for ref in end.inputs for maker in program.makers(ref, end) if end.form == "backward"]
        yield Fault(locating.marked(program, (end, RAISES)), [end, *roots], exactly(end.raised), needs_values=True)


BY_KIND: dict[str, Finder] = {
    "overwritten": overwritten.overwritten,
    "hidden-checkpoint-input": freed.hidden_input,
    "graph-reused": freed.graph_reused,
    "no-gradient": no_gradient.no_gradient,
    "non-finite": non_finite.non_finite,
    "exception": exception,
}
