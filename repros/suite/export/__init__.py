"""Turn one trial into a script that needs nothing of this project, from the case's own source.

`unthreading` makes `run` a global, `inlining` writes its calls as plain torch, and `stand_ins` defines those that
remain. Each name that the script adds is spelled `run.NAME`, until `naming` finds it a free one.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import partial

from repros.base.errors import WrongCall
from repros.harness.case import Training
from repros.suite import catalog
from repros.suite.catalog.source import Source
from repros.suite.catalog.trial import Trial
from repros.suite.export import local_imports
from repros.suite.export.assembly import Assembly
from repros.suite.export.excerpt import Excerpt
from repros.suite.export.header import failures_by_device
from repros.suite.export.launcher import names_in
from repros.suite.export.plan import Brevity, Plan
from repros.suite.export.unthreading import unthreaded

MOST_ADDED_LINES = 25  # to the case's own code, in a script for one process


def _run_parameters(source: Source, trainings: Sequence[Training]) -> Iterator[str]:
    """What the training functions call the run."""
    functions = {each.name: each.args for each in source.tree.body if isinstance(each, ast.FunctionDef)}
    for bound in (each if isinstance(each, partial) else partial(each) for each in trainings):
        if arguments := functions.get(repr(bound.func)):
            yield from (each.arg for each in [*arguments.posonlyargs, *arguments.args][len(bound.args) :][:1])


def _own_code(source: Source, trainings: Sequence[Training]) -> Excerpt:
    own = Excerpt(follows_imports=False)
    own.add(source, names_in(trainings))
    return own


def _assembly(trial: Trial) -> Assembly:
    source = catalog.read(trial.path).source
    signatures = [fails.signature for each in failures_by_device(trial).values() for fails in each]
    compares = not signatures or any(signature.prediction for signature in signatures)
    trainings = [trial.variant.train, trial.reference][: 1 + compares]
    names, own = names_in(trainings), _own_code(source, trainings)
    local_imports.check(source, [block.statement for block in own.blocks], names, trial.variant.needs)
    modules = set(own.imported())
    code = unthreaded([block.text for block in own.blocks], set(_run_parameters(source, trainings)), modules)
    reached = {side: _own_code(source, [each]).blocks for side, each in zip(Plan.sides, trainings, strict=False)}
    sides = [tuple(side for side in reached if block in reached[side]) for block in own.blocks]
    return Assembly(trial, source, own, code, sides, signatures, compares)


def script(trial: Trial) -> str:
    """The most readable script that keeps within the limit, or else the shortest."""
    try:
        assembly = _assembly(trial)
        for brevity in Brevity:
            text, added = assembly.written(brevity)
            if added <= MOST_ADDED_LINES or trial.setup.ranks > 1:
                break
    except SyntaxError as error:
        raise WrongCall(
            f"Cannot rewrite `run` in {trial.path}, as that gives `{(error.text or '').strip()}`. "
            "Make it a plain parameter, and put each of its calls on a line of its own."
        ) from None
    return text
