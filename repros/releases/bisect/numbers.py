"""Where a command passes at both ends: compare their numbers, and bisect that difference."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.base.markdown import code
from repros.base.text import count, one_line
from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN
from repros.releases.bisect import Bisection
from repros.releases.bisect.conclusion import Conclusion
from repros.releases.subjects.command import Command
from repros.releases.subjects.compared import Compared, can_compare, side_in


def _unchanged(first: Bisection, remark: str, status: str = "no-change") -> Conclusion:
    first.conclusion.status = status
    first.conclusion.remarks.append(remark)
    return first.summarized()


def with_numbers(first: Bisection) -> Conclusion:
    """`first` has run."""
    command, environments, ends = first.subject, first.environments, first.passing_ends()
    if type(command) is not Command or first.conclusion.status != "no-change" or not ends:
        return first.conclusion
    releases = [each for each in ends if can_compare(str((first.held or each).version))]
    if len(releases) < 2:
        return _unchanged(first, f"Their numbers were not compared, as that needs torch {OLDEST_TORCH_TO_EXPLAIN}.")
    old, new = releases[0], releases[-1]
    try:
        with (
            tempfile.TemporaryDirectory(prefix="repros-compare-") as folder,
            environments.open(old, held=first.held) as environment,
        ):
            side = side_in(environment, str(old), command, Path(folder), environments.on_status)
            subject = Compared(**vars(command), package=old.package, old=side)
            with environments.open(new, held=first.held) as other:
                result = subject.result_in(other)
            if result.status == "differs":
                return replace(first, subject=subject, releases=releases, logs=first.logs / "numbers").run()
    except NoAnswer as error:
        return _unchanged(first, f"Their numbers were not compared: {code(one_line(str(error), 400))}")
    if result.status == "error":
        why = one_line(result.headline(), 400) + "".join(f" ({each.brief()})" for each in [result.difference] if each)
        status = "ambiguous" if result.repeats is False else "no-change"
        return _unchanged(first, f"Their numbers could not be compared: {code(why)}", status)
    how = "are the same" if result.status == "same" else "differ only by rounding"
    steps = count(result.steps, "step")
    return _unchanged(first, f"The numbers of {old.version} and {new.version} {how} in {steps}. --steps compares more.")
