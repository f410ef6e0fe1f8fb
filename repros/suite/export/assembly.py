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
from repros.suite.catalog.source import Source, defined_by, used_by
from repros.suite.catalog.trial import Trial
from repros.suite.export.check import Check
from repros.suite.export.editing import lines_of
from repros.suite.export.excerpt import Block, Excerpt
from repros.suite.export.header import header
from repros.suite.export.inlining import inlined
from repros.suite.export.launcher import Launcher, names_in
from repros.suite.export.layout import fitted
from repros.suite.export.naming import choose_names, with_names
from repros.suite.export.plan import Brevity, Plan, members
from repros.suite.export.stand_ins import stand_ins

# Where the lines that the script adds find their names, unless the case has them.
_SUPPLIES = """\
import contextlib, faulthandler, pickle, tempfile, torch
from functools import partial
from types import SimpleNamespace
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from repros.harness.run import grad_scaler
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


@dataclass(frozen=True)
class Assembly:
    trial: Trial
    source: Source
    own: Excerpt  # the case's code alone
    unthreaded: list[str]  # one for each of its blocks
    sides: list[tuple[str, ...]]  # likewise
    signatures: list[Signature]  # the failures that the script may meet
    compares: bool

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

    def _added(self, case: Sequence[str], plan: Plan, brevity: Brevity) -> tuple[dict[str, str], list[str]]:
        """The stand-ins, and the launcher."""
        given = {"steps": Check(self.trial, plan).steps()} if plan.compares else {}
        functions = stand_ins("\n".join(case), plan, given)
        used = members("\n".join([*case, *functions.values()]))
        return functions, Launcher(self.trial, plan, self.signatures, used, brevity).statements()

    def _supplied(self, case: Sequence[str], added: Sequence[str]) -> tuple[Excerpt, list[str]]:
        """The imports and the code of this project that the script needs, and which of `case` it still does."""
        imports = [each for each in self.source.tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        source = Source.parse(self.source.path, "\n".join([*map(ast.unparse, imports), *case]))
        supplies, excerpt = Source.parse(Path(__file__), _SUPPLIES), Excerpt()
        trainings = [self.trial.variant.train, self.trial.reference][: 1 + self.compares]
        excerpt.add(source, names_in(trainings) & used_by(ast.parse("\n".join(added))))
        own = [block for block in excerpt.blocks if block.path == source.path]
        taken = {name for block in own for name in defined_by(block.statement)} - {"torch", *excerpt.imported()}
        inserted = used_by(ast.parse("\n".join(case))) - used_by(ast.parse("\n".join(self.unthreaded)))
        wanted = {"torch", *inserted, *used_by(ast.parse("\n".join(added)))}
        excerpt.add(supplies, wanted)
        ours = {name for block in excerpt.blocks if block not in own for name in defined_by(block.statement)}
        ours |= wanted & {name for each in supplies.tree.body for name in defined_by(each)}
        twice = {name for name in wanted if excerpt.imported().count(name) > 1}
        if clash := taken & {"run", "one_rank", *ours} | twice:
            raise WrongCall(f"The script needs the name {min(clash)} for itself. Rename it in the case file.")
        return excerpt, [block.text for block in own]

    def written(self, brevity: Brevity) -> tuple[str, int]:
        """The script, and how many lines it adds to the case's own."""
        code = ast.unparse(ast.parse("\n".join(self.unthreaded)))
        plan = Plan(self.trial.setup, code, self.compares, brevity >= Brevity.ALL_INLINE)
        case = [
            inlined(text, replace(plan, sides=sides)) for text, sides in zip(self.unthreaded, self.sides, strict=True)
        ]
        functions, launcher = self._added(case, plan, brevity)
        excerpt, case = self._supplied(case, [*functions.values(), *launcher])
        copied = [block.text for block in excerpt.blocks if block.path != self.source.path]

        taken = {name for block in excerpt.blocks for name in defined_by(block.statement)}
        taken |= set(excerpt.imported())
        shared = members("\n".join([*case, *functions.values()]))
        names = choose_names([*case, *functions.values(), *launcher], taken, shared)
        definitions = [text.replace(f"def {name}(", f"def {names[name]}(", 1) for name, text in functions.items()]
        blocks = [*copied, *(with_names(text, names, shared) for text in [*case, *definitions, *launcher])]

        gap = 1 if brevity >= Brevity.ONE_BLANK_LINE else 2
        lines = header(self.trial, brevity) + _import_lines(excerpt, "".join(blocks), gap > 1)
        for before, text in zip(["pass", *blocks], blocks, strict=False):
            are_constants = _is_assignment(before) and _is_assignment(text)
            lines += [""] * (0 if are_constants else gap) + text.split("\n")
        as_written = set(self.source.text.split("\n"))
        script = "".join(f"{each}\n" for line in lines for each in ([line] if line in as_written else fitted(line)))
        return script, script.count("\n") - self._own_lines(script, gap)
