"""Turn one trial into a script that needs nothing of this project, from the case's own source."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from repros.base.errors import WrongCall
from repros.base.text import one_line
from repros.harness.case import Fails
from repros.suite import catalog
from repros.suite.catalog.source import Source, defined_by, used_by
from repros.suite.catalog.trial import Trial
from repros.suite.export import local_imports
from repros.suite.export.excerpt import Excerpt, module_source, renamed
from repros.suite.export.launcher import call_of, launcher
from repros.suite.export.trimming import methods_reached, trimmed

_RUN, _STANDALONE = "repros.harness.run", "repros.suite.export.standalone"
_DEVICES = {"cpu": "the CPU", "cuda": "CUDA"}
_OWN_NAMES = frozenset({"SETUP", "Setup", "one_rank"})
_CANDIDATE = "A script like this one showed that on a GPU. This very code has not run on one."


def _failures(trial: Trial) -> dict[str, list[Fails]]:
    """What is expected on each device that the script may find."""
    devices = ["cuda"] if trial.variant.cuda_only else _DEVICES
    return {device: [f for f in trial.variant.fails if f.covers(trial.setup, device)] for device in devices}


def _expectations(trial: Trial, failures: Sequence[Fails]) -> list[str]:
    """A built-in case with no bounds has been run on every release. That is not known of a user's case."""
    return [
        f"Fails on {each.releases}: {each.expectation}"
        if each.names_releases or trial.is_built_in
        else f"Expected to fail (no range of releases is declared): {each.expectation}"
        for each in failures
    ] or ["Expected to run without error."]


def _header(trial: Trial) -> list[str]:
    texts = [f"{trial.case.title}.", f"Report: {trial.case.report}", "", trial.variant.summary]
    failures = _failures(trial)
    expected = {device: _expectations(trial, failures[device]) for device in failures}
    texts += [f"Needs {package}." for package in trial.variant.needs]
    if trial.variant.cuda_only:
        texts += ["Needs CUDA.", *expected["cuda"]]
    elif expected["cpu"] == expected["cuda"]:
        texts += expected["cpu"]
    else:
        texts += [f"On {_DEVICES[device]}: {text}" for device in expected for text in expected[device]]
    if trial.variant.candidate:
        texts.append(_CANDIDATE)
    wrap = partial(textwrap.wrap, width=110, break_long_words=False, break_on_hyphens=False)
    lines = [f"# {line}".rstrip() for text in texts for line in wrap(one_line(text)) or [""]]
    # Python takes the first such words in the first two lines for the file's encoding.
    return ["# coding: utf-8", *lines] if re.search("coding[:=]", "".join(lines[:2])) else lines


def _excerpt(trial: Trial, main: str) -> tuple[Excerpt, dict[str, str]]:
    """The code that `main` needs, and new names for our functions whose names the case also uses."""
    source, called = catalog.read(trial.path).source, used_by(ast.parse(main))
    trainings = [trial.variant.train, trial.reference] if "run.check(" in main else [trial.variant.train]
    names = used_by(ast.parse("\n".join(call_of(training, "run") for training in trainings))) - {"run"}
    own = Excerpt(lambda module: Source.parse(Path(module), ""), _OWN_NAMES)  # the case's code alone
    own.add(source, names)
    local_imports.check(source, [block.statement for block in own.blocks], names, trial.variant.needs)

    runs = {module: module_source(module) for module in (_RUN, _STANDALONE)}
    reached = methods_reached(runs.values(), "\n".join([*(block.text for block in own.blocks), main]), trial.setup)
    runs = {module: trimmed(each, frozenset(reached), trial.setup) for module, each in runs.items()}
    excerpt = Excerpt(lambda module: runs.get(module) or module_source(module), _OWN_NAMES)
    excerpt.add(runs[_RUN], ["Run"])
    excerpt.add(source, names)
    excerpt.add(runs[_STANDALONE], called - names)
    excerpt.imports.setdefault("", set()).update(called & {"torch", "tempfile", "faulthandler"})
    excerpt.imports.setdefault("types", set()).add("SimpleNamespace as Setup")
    if "partial" in called:
        excerpt.imports.setdefault("functools", set()).add("partial")

    taken = {name for block in own.blocks for name in defined_by(block.statement)}
    taken |= {alias.split()[-1] for aliases in own.imports.values() for alias in aliases}
    ours = {name for block in excerpt.blocks if block.path != source.path for name in defined_by(block.statement)}
    if clash := taken & ours & called - names:
        raise WrongCall(f"The script needs the name {min(clash)} for itself. Rename it in the case file.")
    return excerpt, {name: f"{name}_of_the_harness" for name in taken & ours}


def _spaced(statements: Sequence[str]) -> Iterator[str]:
    was_constant = False
    for text in statements:
        is_constant = isinstance(ast.parse(text).body[0], ast.Assign | ast.AnnAssign)
        yield ("\n" if was_constant and is_constant else "\n\n\n") + text
        was_constant = is_constant


def script(trial: Trial) -> str:
    main = launcher(trial, [fails.signature for on_device in _failures(trial).values() for fails in on_device])
    excerpt, names = _excerpt(trial, "\n".join(main))
    imports = excerpt.import_lines()
    standard = [line for line in imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    opening = "\n".join([*_header(trial), "", *standard, "", *(line for line in imports if line not in standard)])
    code = [block.text if block.path == trial.path else renamed(block.text, names) for block in excerpt.blocks]
    return "".join([opening, *_spaced([*code, *main]), "\n"])
