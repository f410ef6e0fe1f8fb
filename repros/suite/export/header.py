"""The comment that opens a script: the report, what the script needs, and what to expect of it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from functools import partial

from repros.base.text import one_line
from repros.harness.case import Fails
from repros.suite.catalog.trial import Trial
from repros.suite.export.layout import WIDTH

_DEVICES = {"cpu": "the CPU", "cuda": "CUDA"}
_CANDIDATE = "Only a similar script has run on a GPU."


def failures_by_device(trial: Trial) -> dict[str, list[Fails]]:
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


def header(trial: Trial, is_spaced: bool) -> list[str]:
    has_title = trial.case.title and (is_spaced or not trial.variant.summary)
    texts = [f"{trial.case.title}."] * bool(has_title) + [trial.variant.summary]
    failures = failures_by_device(trial)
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
    report = [f"Report: {trial.case.report}"] * bool(trial.case.report)
    if is_spaced:
        texts += report
    else:
        texts = [" ".join([*(text.removesuffix(".") + "." for text in texts if text), *report])]
    wrap = partial(textwrap.wrap, width=WIDTH - len("# "), break_long_words=False, break_on_hyphens=False)
    lines = [f"# {line}" for text in texts for line in wrap(one_line(text))]
    # Python takes the first such words in the first two lines for the file's encoding.
    return ["# coding: utf-8", *lines] if re.search("coding[:=]", "".join(lines[:2])) else lines
