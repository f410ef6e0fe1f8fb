"""Turn one trial into a script that needs nothing of this project, from the case's own source."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from repros import catalog
from repros.catalog.source import Source, used_by
from repros.catalog.trial import Trial
from repros.harness.case import Fails
from repros.harness.setups import Setup
from repros.sharing.excerpt import Excerpt, lines_of, module_source
from repros.sharing.launcher import call_of, launcher, needs_whole_step
from repros.text import one_line

_RUN = "repros.harness.run"
_DEVICES = {"cpu": "the CPU", "cuda": "CUDA"}
_OWN_NAMES = frozenset({"SETUP", "Setup", "one_rank"})


def _trimmed_run(setup: Setup, case_text: str) -> Source:
    """`Run`, less the methods that the case never calls and the branches that the setup never takes."""
    source = module_source(_RUN)
    lines = source.text.split("\n")
    dropped: set[int] = set()
    for node in ast.walk(source.tree):
        match node:
            case ast.FunctionDef(name=name) if name != "__init__" and not re.search(rf"\.{name}\b", case_text):
                dropped.update(lines_of(node), [lines_of(node).start - 1])
            case ast.If(test=test) if ast.unparse(test).startswith("self.setup."):
                if not eval(ast.unparse(test), {"self": SimpleNamespace(setup=setup)}):
                    dropped.update(lines_of(node))
            case ast.Expr(value=ast.Constant(value=str())) if node.col_offset:  # docstrings are for case authors
                dropped.update(lines_of(node))
                if not lines[lines_of(node).stop]:
                    dropped.add(lines_of(node).stop)
    kept = [line for at, line in enumerate(lines) if at not in dropped]
    return Source.parse(source.path, "\n".join(kept))


def _failures(trial: Trial) -> dict[str, list[Fails]]:
    """What is expected on each device that the script may find."""
    devices = ["cuda"] if trial.variant.cuda_only else _DEVICES
    return {device: [f for f in trial.variant.fails if f.covers(trial.setup, device)] for device in devices}


def _expectations(failures: Sequence[Fails]) -> list[str]:
    return [f"Fails on {each.releases}: {each.signature}" for each in failures] or ["Expected to run without error."]


def _header(trial: Trial) -> list[str]:
    texts = [f"{trial.case.title}.", f"Report: {trial.case.report}", "", trial.variant.summary]
    failures = _failures(trial)
    if trial.variant.cuda_only:
        texts += ["Needs CUDA.", *_expectations(failures["cuda"])]
    elif failures["cpu"] == failures["cuda"]:
        texts += _expectations(failures["cpu"])
    else:
        texts += [f"On {_DEVICES[device]}: {text}" for device in failures for text in _expectations(failures[device])]
    wrap = partial(textwrap.wrap, width=110, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}".rstrip() for text in texts for line in wrap(one_line(text)) or [""]]


def script(trial: Trial) -> str:
    source = catalog.read(trial.path).source
    signatures = [fails.signature for on_device in _failures(trial).values() for fails in on_device]
    compares = not signatures or any(signature.prediction for signature in signatures)
    whole_step = compares and needs_whole_step(trial)
    trainings = [trial.variant.train, trial.reference] if compares else [trial.variant.train]
    names = used_by(ast.parse("\n".join(call_of(training, "run") for training in trainings))) - {"run"}

    draft = Excerpt(lambda module: Source.parse(Path(module), ""), _OWN_NAMES)  # the case's own code alone
    draft.add(source, names)
    run = _trimmed_run(trial.setup, "\n".join(draft.blocks))
    excerpt = Excerpt(lambda module: run if module == _RUN else module_source(module), _OWN_NAMES)
    excerpt.add(run, ["Run"])
    excerpt.add(source, names)
    if whole_step:
        excerpt.add(module_source("repros.sharing.whole_step"), ["WholeStepRun"])
    excerpt.imports.setdefault("", set()).update(["torch", "tempfile"] if trial.setup.ranks else ["torch"])
    excerpt.imports.setdefault("types", set()).add("SimpleNamespace as Setup")

    imports = excerpt.import_lines()
    standard = [line for line in imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    text = "\n".join([*_header(trial), "", *standard, "", *(line for line in imports if line not in standard)])
    previous = ""
    for block in (*excerpt.blocks, launcher(trial, compares, whole_step)):
        both_constants = all(re.match(r"\w+ = ", each) for each in (previous, block))
        text, previous = text + ("\n" if both_constants else "\n\n\n") + block, block
    return re.sub(r"  # type: ignore\S*", "", text)
