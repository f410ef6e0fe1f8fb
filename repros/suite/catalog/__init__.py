"""Find cases, and turn what a user typed into trials."""

from __future__ import annotations

import ast
import difflib
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from repros.base.errors import WrongCall
from repros.harness.case import Case
from repros.suite.catalog import own_reference
from repros.suite.catalog.declaration import declared
from repros.suite.catalog.source import Source
from repros.suite.catalog.trial import CASES, Trial

_MARK = re.compile(r"#\s*(SAVED|FAULT)\b")


@dataclass(frozen=True)
class CaseFile:
    source: Source
    case: Case

    @property
    def is_built_in(self) -> bool:
        return self.source.path.parent == CASES

    @property
    def description(self) -> str:
        return ast.get_docstring(self.source.tree) or ""

    @property
    def marked_lines(self) -> dict[int, str]:
        """The lines with a `# SAVED` or `# FAULT` comment, by number."""
        lines = enumerate(self.source.text.split("\n"), start=1)
        return {number: line.strip() for number, line in lines if _MARK.search(line)}


@cache
def read(path: Path) -> CaseFile:
    source = Source.read(path)
    return CaseFile(source, declared(source))


@cache
def parse(path: Path, text: str) -> CaseFile:
    """For workers, which get the text from their caller."""
    source = Source.parse(path, text)
    return CaseFile(source, declared(source))


def _built_in_paths() -> dict[str, Path]:
    return {path.stem.replace("_", "-"): path for path in sorted(CASES.glob("[!_.]*.py"))}


def built_in() -> list[CaseFile]:
    return [read(path) for path in _built_in_paths().values()]


def _unknown(kind: str, name: str, choices: Iterable[str]) -> WrongCall:
    known = list(dict.fromkeys(choices))
    near = [choice for choice in known if name and name.lower() in choice]
    near = near or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {', '.join(known)}."
    return WrongCall(f"There is no {kind} named {name!r}. {hint}")


def find(selector: str) -> tuple[CaseFile, str | None]:
    """The case and the variant's name in `CASE[:VARIANT]`, where CASE is a name or a file."""
    name, colon, variant = selector.rpartition(":")
    if not colon or selector.endswith(".py"):
        name, variant = selector, ""
    paths = _built_in_paths()
    if name in paths:
        found = read(paths[name])
    elif name.endswith(".py") or "/" in name:
        found = read(Path(name).expanduser().resolve())
    elif os.path.isfile(own := f"{name.replace('-', '_')}.py"):
        raise WrongCall(f"There is no built-in case named {name!r}. Give a case of your own by its file: {own}")
    else:
        raise _unknown("case", name, paths)
    names = [each.name for each in found.case.variants]
    if variant and variant not in names:
        raise _unknown(f"variant of {found.case.name}", variant, names)
    return found, variant or None


def select(
    selectors: Sequence[str] = (), size: str = "small", setup: str | None = None, candidates: bool = False
) -> list[Trial]:
    """Every trial that `selectors` name, each once. No selector means every built-in case.

    Without `candidates`, a candidate has to be named: as a variant, or as a case whose reported failure is one.
    """
    chosen = [find(selector) for selector in selectors] or [(found, None) for found in built_in()]
    paths: dict[str, Path] = {}
    trials = {}
    for found, name in chosen:
        path, case = found.source.path, found.case
        if paths.setdefault(case.name, path) != path:
            raise WrongCall(f"{paths[case.name]} and {path} both name their case {case.name}. Rename one.")
        takes_candidates = candidates or bool(selectors and case.is_candidate)
        for variant in case.variants:
            if name == variant.name or (name is None and (takes_candidates or not variant.candidate)):
                for each in variant.setups:
                    trials[path, variant.name, each.id] = Trial(path, case, variant, replace(each, size=size))
    kept = [trial for trial in trials.values() if setup in (None, trial.setup.id)]
    if not kept:
        raise _unknown("setup", setup or "", (trial.setup.id for trial in trials.values()))
    for trial in kept:
        own_reference.check(read(trial.path).source, trial)
    return kept


def select_variant(selector: str, size: str = "small", setup: str | None = None) -> list[Trial]:
    """The trials of one variant, `reported` unless `selector` names another."""
    return select([selector if find(selector)[1] else f"{selector.rstrip(':')}:reported"], size, setup)


def arguments_for(trial: Trial, device: str) -> str:
    """What to type after `repros run` or `repros matrix` to get this one trial again."""
    size = ["--size", trial.setup.size] if trial.setup.size != "small" else []
    selector = f"{trial.case.name if trial.is_built_in else trial.path}:{trial.variant.name}"
    return shlex.join([selector, "--setup", trial.setup.id, "--device", device, *size])
