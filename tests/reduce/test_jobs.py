"""Real jobs are reduced, and each script is then run apart from them."""

import ast
import json
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from repros.base import messages
from repros.reduce import search
from repros.reduce.trials import Trials

pytestmark = pytest.mark.slow
PYTHON = sys.executable
SILENT = "AssertionError: .*, and should be"


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def marks_of(script):
    return "\n".join(line.partition("# ")[2] for line in script.splitlines() if "# " in line)


def assert_fit_to_post(done, kind, folder):
    assert (done.returncode, done.json["status"], done.json["finding"]["kind"]) == (0, "reduced", kind), done.stdout
    assert len(done.script.splitlines()) == done.json["lines"] <= 40
    assert max(map(len, done.script.splitlines())) <= 120
    imports = [each for each in ast.walk(ast.parse(done.script)) if isinstance(each, ast.Import | ast.ImportFrom)]
    packages = {(getattr(each, "module", "") or each.names[0].name).split(".")[0] for each in imports}
    assert packages - sys.stdlib_module_names == {"torch"}
    assert str(folder) not in done.script
    assert ".py" not in done.script


def ending_of(script, folder, *arguments):
    (folder / "alone.py").write_text(script)
    return subprocess.run([PYTHON, "alone.py", *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.end_to_end("reduce")
def test_a_project_on_a_timm_model(reduce, cli, tmp_path_factory):
    done = reduce("--report", "issue.md", "--", PYTHON, "project/train.py", "--hf-token", "s3cr3tvalue")
    assert_fit_to_post(done, "overwritten", cli.folder)
    assert "saves a tensor for backward, in Attended.attention (Conv2d)\nwrites over it, in Attended" in marks_of(
        done.script
    )
    assert (done.json["has_fix"], done.json["values"]) == (True, {})
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert messages.IN_PLACE in ending_of(done.script, elsewhere).stderr
    assert ending_of(done.script, elsewhere, "fixed").returncode == 0
    report = (cli.folder / "issue.md").read_text()
    for part in (f"```python\n{done.script}```", messages.IN_PLACE, "features *= weights", "- torch: `"):
        assert part in report
    assert [each for each in (str(cli.folder), sys.prefix, "s3cr3t") if each in report] == []


@pytest.mark.parametrize(
    ("fault", "kind", "error", "line"),
    [
        ("tuple", "hidden-checkpoint-input", messages.FREED, "use_reentrant=not fixed)"),
        ("function", "overwritten", SILENT, "gain.mul_(0.5)  # writes over it"),
        ("label", "exception", "IndexError: Target 17 is out of bounds", "F.cross_entropy("),
        sweep("operator", "overwritten", messages.IN_PLACE, "hidden += x  # writes over it"),
        sweep("in-a-checkpoint", "overwritten", SILENT, "use_reentrant=False)"),
        sweep("hooks", "overwritten", SILENT, "saved_tensors_hooks("),
        sweep("foreach", "overwritten", messages.IN_PLACE, "_foreach_mul_([head_weight], 0.99)  # writes over it"),
        sweep("optimizer", "overwritten", messages.IN_PLACE, ".step()  # writes over it"),
        sweep("fused", "overwritten", SILENT, "fused=True).step()  # writes over it"),
        sweep("data", "overwritten", SILENT, "head_weight.data.mul_(0.5)  # writes over it"),
        sweep("twice", "graph-reused", messages.FREED, "(retain_graph=fixed)  # frees the graph"),
        sweep("detach", "no-gradient", messages.NO_HISTORY, ".detach()  # cuts the gradient off"),
        sweep("no-grad", "no-gradient", SILENT, "with torch.set_grad_enabled(fixed):"),
        sweep("unused", "no-gradient", messages.UNREDUCED, "self.spare_weight = "),
        sweep("sqrt", "non-finite", SILENT, ".sqrt()  # its gradient is not finite"),
        sweep("overflow", "non-finite", SILENT, ".exp()  # its result is not finite"),
        sweep("shapes", "exception", r"cannot be multiplied \(8x84 and 12x5\)", "F.linear("),
    ],
)
def test_each_kind(reduce, cli, fault, kind, error, line):
    done = reduce("--", PYTHON, "faults.py", fault)
    assert_fit_to_post(done, kind, cli.folder)
    assert line in done.script
    assert re.search(error, ending_of(done.script, cli.folder).stderr)
    assert done.json["has_fix"] == (kind != "exception")
    assert bool(done.json["values"]) == ("come from" in done.script) == (fault in ("label", "overflow"))
    assert [each for each in ("0.731", "Private words") if each in done.script] == []


@pytest.mark.parametrize(
    ("fault", "kind", "lines"),
    [
        (
            "carried",
            "graph-reused",
            ["= nn.LSTM(", ".detach()", "# takes the old graph into the next step, in Net.rnn"],
        ),
        sweep(
            "empty-row", "non-finite", ["= nn.MultiheadAttention(", 'float("-inf")', "is not finite, in Net.attention"]
        ),
        sweep("where", "non-finite", [".sqrt()  # its result is not finite", "# hides that from the loss"]),
        sweep("no-rows", "non-finite", ["(0, ", ".mean()  # its result is not finite"]),
        sweep("bad-data", "non-finite", ['float("nan")', "# reads data that is not finite"]),
        sweep("own-backward", "non-finite", ["LEAST = 0.0", "def root(x):", "# its gradient is not finite, in Net"]),
        sweep("too-large", "exception", [", 700000, ", "# raises, in Net.words (Embedding)"]),
        sweep("computed", "overwritten", [".data.div_(0.7)  # writes over it"]),
        sweep("compiled", "overwritten", [".add_(1)  # writes over it"]),
        sweep("item", "no-gradient", [".item(), requires_grad=True)  # cuts the gradient off"]),
        sweep("list", "no-gradient", ["], requires_grad=True)  # cuts the gradient off"]),
        sweep("closure", "hidden-checkpoint-input", ["# reads what was not passed directly"]),
        sweep("scale", "overwritten", ["kept = ", "use_reentrant=False)", ".mul_(2)  # writes over it"]),
        sweep("residual", "overwritten", ["use_reentrant=False)  # saves a tensor for backward"]),
        sweep("reentrant-residual", "overwritten", ["use_reentrant=True)  # saves a tensor for backward"]),
        sweep("next-batch", "overwritten", ["F.embedding(", ".data.copy_("]),
        sweep("statistics", "overwritten", ["training=True)  # writes over it, in Net.norm"]),
        sweep("low-rate", "overwritten", ["lr=0.5, fused=True).step()  # writes over it"]),
        sweep("stepped", "overwritten", ["(copy.deepcopy(lstm) if fixed else lstm)("]),
        sweep("segment", "exception", ["use_reentrant=True)", "backward()  # raises"]),
        sweep("by-hand", "exception", ["head_weight -= "]),
        sweep("grown", "exception", [".lerp_(", "# raises, in Adam.step"]),
        sweep("worker", "exception", [".sub_("]),
        sweep("slope", "no-gradient", ["create_graph=fixed)"]),
    ],
)
def test_the_cause_is_kept(reduce, cli, fault, kind, lines):
    done = reduce("--", PYTHON, "layers.py", fault)
    assert_fit_to_post(done, kind, cli.folder)
    assert [each for each in lines if each not in done.script] == [], done.script
    assert done.json["has_fix"] == (kind != "exception" and fault != "no-rows")
    assert [each for each in ("731", "private") if each in done.script] == []
    assert bool(done.json["notes"]) == (fault == "compiled")


@pytest.mark.sweep
def test_any_operator_can_be_recorded(reduce, cli):
    done = reduce("--kind", "exception", "--", PYTHON, "operators.py")
    assert_fit_to_post(done, "exception", cli.folder)
    assert done.json["calls"] > 2000


@pytest.mark.sweep
def test_a_difference_in_compiled_code(reduce, cli):
    done = reduce("--torch", "2.13.0,2.11.0", "--", "python", "compiled.py")
    assert_fit_to_post(done, "difference", cli.folder)
    assert re.search(r'torch.compile\(block, backend="aot_eager"\)\(\w+\)  # its gradient differs', done.script)
    assert "Product.apply(" in done.script


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["in-a-checkpoint", "fused", "tuple", "sqrt"])
def test_explain_finds_the_same_fault_in_the_script(reduce, cli, fault):
    done = reduce("--", PYTHON, "faults.py", fault)
    cli("explain", "--json", "again.json", "repro.py")
    again = json.loads((cli.folder / "again.json").read_text())
    assert [each["kind"] for each in again["findings"] + again["warnings"]] == [done.json["finding"]["kind"]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "options", "launcher", "kind", "mark"),
    [
        ("uniformer", "", "python", "overwritten", "dpe (Conv3d)"),
        ("flux2", "--torch 2.11.0 --with diffusers==0.36.0", "python", "hidden-checkpoint-input", "Flux2"),
        ("poseguider", "--torch 2.11.0", "torchrun --standalone --nproc-per-node=2", "overwritten", "DDP broadcasts"),
    ],
)
def test_the_reports(reduce, cli, model, options, launcher, kind, mark):
    done = reduce(*options.split(), "--", *launcher.split(), "reports.py", model)
    assert_fit_to_post(done, kind, cli.folder)
    assert mark in marks_of(done.script)
    assert done.json["has_fix"]


def test_a_sound_job_gets_no_script(reduce):
    done = reduce("--steps", "2", "--", PYTHON, "faults.py", "none")
    assert (done.returncode, done.script, done.json["status"]) == (3, None, "error")
    assert "showed no fault" in done.json["error"]


@pytest.mark.sweep
def test_a_script_that_passes_in_a_fresh_process_is_not_handed_over(reduce, cli, monkeypatch):
    fresh = Trials.fresh
    monkeypatch.setattr(Trials, "fresh", lambda self, *_: fresh(self, "pass"))
    done = reduce("--", PYTHON, "faults.py", "operator")
    assert (done.returncode, done.script) == (3, None)
    assert "showed it in a fork, but did not show it in a fresh process" in done.json["error"]


@pytest.mark.sweep
def test_the_best_script_so_far_is_written_when_the_time_runs_out(reduce, monkeypatch):
    shrinking = search.shrinking

    def too_late(*arguments):
        monkeypatch.setattr("repros.reduce.reduction.time", SimpleNamespace(monotonic=lambda: math.inf))
        return shrinking(*arguments)

    monkeypatch.setattr(search, "shrinking", too_late)
    done = reduce("--", PYTHON, "faults.py", "operator")
    assert (done.returncode, done.json["has_fix"]) == (0, True)
    assert "(8, 7, 12" in done.script
    assert "The time ran out" in done.json["notes"][0]
