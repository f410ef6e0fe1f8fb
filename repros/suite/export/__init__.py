"""Turn one trial into a script that needs nothing of this project, from the case's own source.

`unthreading` makes `run` a global, `inlining` writes its calls as plain torch, and `stand_ins` defines those that
remain. Where that cannot be done, the case's code stays as it is, and the script has a copy of `Run`.
Each name that the script adds is spelled `run.NAME`, until `naming` finds it a free one.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from repros.harness.case import Training
from repros.suite import catalog
from repros.suite.catalog.source import Source
from repros.suite.catalog.trial import Trial
from repros.suite.export import local_imports
from repros.suite.export.assembly import Assembly
from repros.suite.export.check import may_fail_past_the_gradients
from repros.suite.export.excerpt import Excerpt
from repros.suite.export.header import failures_by_device
from repros.suite.export.launcher import names_in, text_of
from repros.suite.export.plan import Plan
from repros.suite.export.unthreading import CannotRewrite, unthreaded

MOST_ADDED_LINES = 25  # to the case's own code, in a script for one process


def _own_code(source: Source, trainings: Sequence[Training]) -> Excerpt:
    own = Excerpt(follows_imports=False)
    own.add(source, names_in(trainings))
    return own


def _without_comments(blocks: Sequence[str]) -> str:
    return ast.unparse(ast.parse("\n".join(blocks)))


def _rewritten(assembly: Assembly, code: Sequence[str], plan: Plan) -> str:
    """The most readable script that keeps within the limit, or else the shortest."""
    text, added = assembly.written(code, plan, is_spaced=True)
    if added > MOST_ADDED_LINES and plan.is_one_process:
        text, added = assembly.written(code, plan, is_spaced=False)
        if added > MOST_ADDED_LINES and assembly.trial.is_built_in:
            text, _ = assembly.written(code, replace(plan, takes_shortcuts=True), is_spaced=False)
    return text


def script(trial: Trial) -> str:
    source = catalog.read(trial.path).source
    signatures = [fails.signature for each in failures_by_device(trial).values() for fails in each]
    compares = not signatures or any(signature.prediction for signature in signatures)
    trainings = [trial.variant.train, trial.reference][: 1 + compares]
    roots, own = names_in(trainings), _own_code(source, trainings)
    local_imports.check(source, [block.statement for block in own.blocks], roots, trial.variant.needs)

    reached = {side: _own_code(source, [each]).blocks for side, each in zip(Plan.sides, trainings, strict=False)}
    sides = [tuple(side for side in reached if block in reached[side]) for block in own.blocks]
    assembly = Assembly(trial, source, roots, own, sides, signatures)
    code, calls = [block.text for block in own.blocks], [text_of(each) for each in trainings]
    updates = compares and may_fail_past_the_gradients(trial)
    plan = Plan(trial.setup, _without_comments([*code, *calls]), compares, updates)
    try:
        plain = unthreaded(code, [f"{each}(run)" for each in calls])
        return _rewritten(assembly, plain, replace(plan, code=_without_comments([*plain, *calls])))
    except (CannotRewrite, SyntaxError):  # an edit in an unusual layout may leave no valid Python
        return assembly.written(code, replace(plan, keeps_run=True), is_spaced=True)[0]
