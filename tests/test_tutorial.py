"""Follows docs/tutorial.md, with the script, the fix and the expected output all taken from the page."""

import json
import re
from pathlib import Path

import pytest

from repros.base.versions import within

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def side_of(diff, sign):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in (" ", sign))


def losses(text):
    return [float(loss) for loss in re.findall(r"^step +\d+  loss (\S+)$", text, re.MULTILINE)]


def assert_printed(shown, done):
    """Each line of explain's that the page shows was printed. `...` ends a shortened one."""
    printed = " ".join(done.stderr.split())
    for line in shown.splitlines():
        if not line.startswith(("$ ", "step ")):
            assert " ".join(line.removesuffix("...").split()) in printed


@pytest.fixture
def explain(cli):
    import torch

    if not within(torch.__version__, since="2.3"):
        pytest.skip("needs torch 2.3 or later for GradScaler on the CPU")

    def run(script):
        cli.write("train.py", script)
        done = cli("explain", "--json", "found.json", "train.py")
        return done, json.loads((cli.folder / "found.json").read_text())

    return run


def test_the_script_has_the_finding_and_the_flat_loss_that_the_page_shows(explain):
    (script,), (unwatched, shown, _) = blocks("python"), blocks("console")
    done, found = explain(script)
    assert done.returncode == 1, done.stderr
    (finding,) = found["findings"]
    assert (finding["kind"], finding["silent"]) == ("scaled-gradients", True)
    assert [(place["role"], place["line"]) for place in finding["places"]] == [("clipped", 16), ("unscaled", 17)]
    assert_printed(shown, done)
    assert losses(done.stdout) == pytest.approx(losses(unwatched), abs=0.011)  # one in the last printed digit


def test_the_fixed_script_is_clean_and_learns_as_the_page_shows(explain):
    (script,), (diff,), (*_, shown) = blocks("python"), blocks("diff"), blocks("console")
    done, found = explain(script.replace(side_of(diff, "-"), side_of(diff, "+")))
    assert done.returncode == 0, done.stderr
    assert (found["findings"], found["warnings"], found["complete"]) == ([], [], True)
    assert_printed(shown, done)
    assert losses(done.stdout) == pytest.approx(losses(shown), abs=0.011)
