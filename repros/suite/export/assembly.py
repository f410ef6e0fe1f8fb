"""Put one script together from its parts, and count the lines that it adds to the case's own."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repros.base.errors import WrongCall
from repros.harness.signatures import Signature
from repros.suite.catalog.source import Source, used_by
from repros.suite.catalog.trial import Trial
from repros.suite.export.check import Check
from repros.suite.export.editing import lines_of
from repros.suite.export.excerpt import Block, Excerpt, module_source
from repros.suite.export.header import header
from repros.suite.export.inlining import inlined
from repros.suite.export.launcher import Launcher
from repros.suite.export.layout import fitted
from repros.suite.export.naming import choose_names, with_names
from repros.suite.export.plan import Plan, members
from repros.suite.export.stand_ins import stand_ins
from repros.suite.export.unthreading import CannotRewrite

# Where the lines that the script adds find their names.
_SUPPLIES = """\
import contextlib, faulthandler, pickle, tempfile, torch
from functools import partial
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from repros.harness.run import Run, grad_scaler
from repros.harness.setups import Setup
from repros.suite.export.standalone import device_of_rank, in_process_group
from repros.suite.judging.measures import portable
"""


def _is_assignment(text: str) -> bool:
    return isinstance(ast.parse(text).body[-1], ast.Assign | ast.AnnAssign)


def _import_lines(excerpt: Excerpt, code: str, is_spaced: bool) -> list[str]:
    if "torch.utils.checkpoint.checkpoint" in code:  # old releases do not import it with torch
        excerpt.imports[""] = excerpt.imports[""] - {"torch"} | {"torch.utils.checkpoint"}
    imports = excerpt.import_lines()
    standard = [line for line in imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return [*standard, *[""] * (is_spaced and bool(standard)), *(line for line in imports if line not in standard)]


def _names_used(blocks: Sequence[str]) -> set[str]:
    return used_by(ast.parse("\n".join(blocks)))


@dataclass(frozen=True)
class Assembly:
    trial: Trial
    source: Source
    roots: set[str]  # the names that the trainings are made of
    own: Excerpt  # the case's code alone
    sides: list[tuple[str, ...]]  # for each of its blocks, those that reach it
    signatures: list[Signature]  # the failures that the script may meet

    def _blank_lines_before(self, block: Block) -> int:
        before = self.source.text.split("\n")[: lines_of(block.statement).start]
        return next((count for count, line in enumerate(reversed(before)) if line.strip()), 0)

    def _own_lines(self, script: str, gap: int) -> int:
        """Its statements, the blank lines that it has before them and the script keeps, and its imports."""
        blocks = sum(
            len(lines_of(each.statement)) + min(gap, self._blank_lines_before(each)) for each in self.own.blocks
        )
        imports = (each for each in self.source.tree.body if isinstance(each, ast.Import | ast.ImportFrom))
        modules = {ast.unparse(each).split()[1] + ast.unparse(each)[0] for each in imports}
        kept = (line for line in script.split("\n") if re.match("import |from ", line))
        return blocks + sum(line.split()[1] + line[0] in modules for line in kept)

    def _excerpts(self, case: Sequence[str], roots: set[str], wanted: set[str], plan: Plan) -> tuple[Excerpt, Excerpt]:
        """What the script still needs of `case`, and the imports and code that this project supplies for `wanted`."""
        imports = [each for each in self.source.tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        theirs, ours = Excerpt(follows_imports=False), Excerpt()
        theirs.add(Source.parse(self.source.path, "\n".join([*map(ast.unparse, imports), *case])), roots)
        for module, name in theirs.left_out:
            ours.add(module_source(module), [name])
        ours.add(Source.parse(Path(__file__), _SUPPLIES), wanted)
        supplied, taken = ours.origins(), theirs.origins()
        clashes = {name for name in supplied if taken.get(name, supplied[name]) != supplied[name]}
        defined = {"CheckedRun": plan.keeps_run and plan.compares, "one_rank": not plan.is_one_process}
        if needed := clashes & wanted | {name for name in taken if defined.get(name)}:
            if not plan.keeps_run:
                raise CannotRewrite
            raise WrongCall(f"The script needs the name {min(needed)} for itself. Rename it in the case file.")
        return theirs, ours.renamed(clashes)

    def written(self, code: Sequence[str], plan: Plan, is_spaced: bool) -> tuple[str, int]:
        """The script, and how many lines it adds to the case's own. `code` has a text for each of the case's blocks."""
        check, case, functions = Check(self.trial, plan), list(code), dict[str, str]()
        if plan.keeps_run:
            rewritten, added = [], [check.subclass()] * plan.compares
        else:
            case = [inlined(text, replace(plan, sides=sides)) for text, sides in zip(code, self.sides, strict=True)]
            functions = stand_ins("\n".join(case), check)
            rewritten, added = case, [*functions.values()]
        shared = members("\n".join([*rewritten, *added]))
        added += Launcher(self.trial, plan, self.signatures, shared, is_spaced).statements()

        wanted = _names_used(added) - (self.roots - {"partial"}) | _names_used(case) - _names_used(code)
        theirs, ours = self._excerpts(case, self.roots & _names_used(added), wanted | {"torch"}, plan)
        names = choose_names([*rewritten, *added], {*theirs.origins(), *ours.origins()}, shared)
        for at, name in enumerate(functions):
            added[at] = added[at].replace(f"def {name}(", f"def {names[name]}(", 1)
        blocks = [block.text for block in ours.blocks]
        blocks += [each.text if plan.keeps_run else with_names(each.text, names, shared) for each in theirs.blocks]
        blocks += [with_names(text, names, shared) for text in added]

        gap = 2 if is_spaced else 1
        theirs.add_imports(ours)
        lines = header(self.trial, is_spaced) + _import_lines(theirs, "".join(blocks), is_spaced)
        for before, text in zip(["pass", *blocks], blocks, strict=False):
            are_constants = _is_assignment(before) and _is_assignment(text)
            lines += [""] * (0 if are_constants else gap) + text.split("\n")
        as_written = set(self.source.text.split("\n"))
        script = "".join(f"{each}\n" for line in lines for each in ([line] if line in as_written else fitted(line)))
        ast.parse(script)
        return script, script.count("\n") - self._own_lines(script, gap)
