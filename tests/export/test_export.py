import ast
import multiprocessing
import re
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import decode_source
from pathlib import Path

import pytest

from repros.base.errors import WrongCall
from repros.base.versions import installed, within
from repros.suite import catalog
from repros.suite.catalog.source import defined_by
from repros.suite.export import script
from repros.suite.judging.records import Raised
from repros.suite.new import write_case

TESTS = Path(__file__).parents[1]
TEMPLATE = catalog.CASES.parent / "suite" / "new" / "template.py"
# A fork of a process that has imported torch, in which this project cannot be imported.
RUN = """\
import gc, os, runpy, sys
gc.freeze()  # or the collector would copy every page of the fork
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.update(variables)
sys.modules["repros"] = None
runpy.run_path(path, run_name="__main__")
"""


def hiding_gpus(device):
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


@pytest.fixture
def device(suite):
    """Where a script may run. This test's own ranks may be holding an exclusive GPU."""
    return "cpu" if suite.machine.exclusive else suite.machine.device


def run_exported(trial, folder, device="cpu"):
    (folder / "exported.py").write_text(script(trial))
    return run_script(folder / "exported.py", device)


def run_script(path, device):
    """What the script raised, if anything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(exec, RUN, {"path": str(path), "variables": hiding_gpus(device)}).exception()


def check_exported(trial, folder, device):
    expected = trial.variant.expected_failure(trial.setup, device, {"torch": installed("torch")})
    error = run_exported(trial, folder, device)
    if expected is None:
        assert error is None
    elif expected.signature.prediction is None:
        assert expected.signature.is_raised(Raised.of(error).types, str(error), trial.setup.dtype), error
    else:
        assert f"AssertionError: in step {expected.step or 0}, " in f"{type(error).__name__}: {error}"


ORDINARY = {found.case.name for found in catalog.built_in() if not found.case.is_candidate}
IN_ONE_PROCESS = sorted(ORDINARY - {"rank-skips-batch", "replicas-part"})


@pytest.mark.parametrize("name", [*IN_ONE_PROCESS, pytest.param("replicas-part", marks=pytest.mark.slow)])
def test_the_exported_failure_fails_and_a_fix_passes(name, device, tmp_path):
    trials = catalog.select([name])
    if missing := [need for need in trials[0].variant.needs if not installed(need.name)]:
        pytest.skip(f"needs {missing[0]}")
    check_exported(trials[0], tmp_path, device)
    check_exported(next(trial for trial in trials if trial.variant.role == "fix"), tmp_path, device)


@pytest.mark.parametrize(
    "selector",
    [
        "judging/steps_case.py:resumed",
        "judging/steps_case.py:small-rate",
        "judging/steps_case.py:nan",
        "fused-adam-layout:restride",
        "checkpoint-cuda-rng:state-not-kept",
        pytest.param("step-before-backward:fsdp", marks=pytest.mark.slow),
        pytest.param("step-before-backward:compiled", marks=pytest.mark.slow),
    ],
)
def test_steps_shards_and_the_compiler_export_too(selector, tmp_path):
    check_exported(catalog.select([f"{TESTS}/{selector}" if "/" in selector else selector])[0], tmp_path, "cpu")


@pytest.mark.parametrize(
    "trial", catalog.select([str(each) for each in sorted(TESTS.glob("export/*_case.py"))]), ids=lambda each: each.name
)
def test_a_script_agrees_with_the_verdict(trial, cpu_suite, tmp_path):
    result = cpu_suite.run(trial)
    assert result.outcome == result.expected, result.account()
    check_exported(trial, tmp_path, "cpu")


@pytest.mark.slow
def test_an_exported_hang_ends_by_itself_and_shows_where_it_waited(cli):
    text = script(catalog.select_variant("rank-skips-batch")[0])
    assert "rank 0 waits in `run.backward(`, rank 1 waits in `dist.barrier()`" in text
    text = text.replace("dump_traceback_later(30,", "dump_traceback_later(10,")  # only to save time
    text = text.replace("spawn(one_rank,", "start_processes(one_rank,")  # forked ranks, only to save time
    path = cli.write("hang.py", "import torch._dynamo\n" + text.replace(",), 2)\n", ',), 2, start_method="fork")\n'))
    variables = cli.variables | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, path], env=variables, capture_output=True, text=True, timeout=120)
    lines = path.read_text().split("\n")
    waits = [lines[int(number) - 1] for number in re.findall(r'hang.py", line (\d+) in train', done.stderr)]
    assert done.returncode == 1 and waits
    assert all(".backward(" in line or "dist.barrier()" in line for line in waits), done.stderr


@pytest.mark.slow
def test_an_exported_crash_shows_its_line(cli):
    path = cli.write("crash.py", script(catalog.select([f"{TESTS}/judging/hangs_and_crashes_case.py:segfault"])[0]))
    done = subprocess.run([sys.executable, path], env=cli.variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGSEGV and " in die\n" in done.stderr


def test_a_case_may_use_the_names_that_the_comparison_has(tmp_path):
    path = with_template(tmp_path, "written_out", "steps")
    Path(path).write_text(
        Path(path)
        .read_text()
        .replace("out_of_place", "history")
        .replace("batch ", "device ")
        .replace("(batch)", "(device)")
    )
    assert run_exported(catalog.select_variant(f"{path}:out-of-place")[0], tmp_path) is None


@pytest.mark.end_to_end("export")
def test_a_script_starts_its_own_ranks(cli, device):
    assert cli("export", "poseguider-batchnorm:silent-buffer", "-o", "bug.py").returncode == 0
    error = str(run_script(cli.folder / "bug.py", device))
    if not within(installed("torch"), since="2.12"):
        assert "[4]] is at version" in error
    else:
        assert "in step 0, 0.projection.weight.grad is tensor(" in error


def test_a_failure_that_lies_past_the_gradients_shows_in_the_script(tmp_path):
    (trial,) = catalog.select([f"{TESTS}/judging/whole_step_case.py:predicted-ascent"])
    assert re.fullmatch(r"(?s)in step 0, 0.first.weight is tensor.*, not tensor.*", str(run_exported(trial, tmp_path)))
    assert "norm.running_mean is tensor(" in str(run_exported(catalog.select(["batchnorm-stats-twice"])[0], tmp_path))


def silent_failures():
    """Those that show here, in one process."""
    for trial in catalog.select(candidates=True) + catalog.select([f"{TESTS}/export/optimizer_case.py"]):
        can_run = not trial.variant.cuda_only and all(need.name == "torch" for need in trial.variant.needs)
        expected = trial.variant.expected_failure(trial.setup, "cpu", {"torch": installed("torch")})
        if can_run and trial.setup.ranks < 2 and expected and expected.signature.prediction:
            yield pytest.param(trial, expected.step or 0, id=trial.name, marks=[pytest.mark.slow] * trial.is_built_in)


@pytest.mark.parametrize(("trial", "step"), list(silent_failures()))
def test_a_failure_does_not_pass_the_check_of_a_fix(trial, step, tmp_path):
    mutant = replace(trial, variant=replace(trial.variant, role="fix", name="mutant", fails=()))
    assert str(run_exported(mutant, tmp_path)).startswith(f"in step {step}, ")


@pytest.mark.slow
@pytest.mark.parametrize("name", [found.case.name for found in catalog.built_in()])
def test_the_shortcuts_of_built_in_scripts_raise_no_false_alarm(name, tmp_path):
    for trial in catalog.select([name], candidates=True):
        can_run = not trial.variant.cuda_only and all(need.name == "torch" for need in trial.variant.needs)
        if can_run and not trial.variant.fails and trial.setup.ranks < 2 and "print(" not in script(trial):
            assert run_exported(trial, tmp_path) is None, trial.name


def with_template(tmp_path, old, new):
    (tmp_path / "case.py").write_text(TEMPLATE.read_text().replace(old, new))
    return str(tmp_path / "case.py")


def test_the_expectation_is_given_for_each_device(tmp_path):
    path = with_template(tmp_path, '"overwritten")]', '"overwritten", where={"device": "cuda"})]')
    text = script(catalog.select_variant(path)[0])
    assert "# On the CPU: Expected to run without error.\n# On CUDA: Expected to fail (no range of" in text


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ("", "Expected to fail (no range of releases is declared): RuntimeError"),
        (', since="2.1"', "Fails on torch>=2.1: RuntimeError"),
        (', seen_on="2.11.0"', "Fails on torch 2.11.0 (no other tried): RuntimeError"),
    ],
)
def test_a_users_case_claims_only_the_releases_that_it_declares(declared, said, tmp_path, cli):
    path = with_template(tmp_path, '"overwritten")]', f'"overwritten"{declared})]')
    text = script(catalog.select_variant(path)[0])
    assert f"# {said}" in text
    assert "every torch" not in text + cli("show", path).stdout


def test_the_header_says_what_the_script_needs():
    text = script(catalog.select_variant("triton-overwrites-saved")[0])
    assert "Needs triton 3.2 or later. Fails on every torch" in text.replace("\n#", "")


def with_imports(tmp_path, at_the_top="", inside="pass"):
    """The template, with a fix that runs `inside`, and a module and a package beside it."""
    (tmp_path / "helpers.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "layers").mkdir()
    (tmp_path / "layers" / "gate.py").touch()
    path = Path(with_template(tmp_path, "from repros.harness.run ", f"{at_the_top}\nfrom repros.harness.run "))
    path.write_text(re.sub("(def out_of_place.*\n)", f"\\1    {inside}\n", path.read_text()))
    return path


@pytest.mark.parametrize(
    ("at_the_top", "inside", "reason"),
    [
        ("from helpers import twice", "twice(1)", "`from helpers import twice`, as the script would need that file"),
        ("import os, helpers as h", "h.twice(os.sep)", "would need that file"),
        ("import layers.gate", "layers.gate", "would need that file"),
        ("import helpers", "pass", "would need that file"),
        ("", "from helpers import twice", "would need that file"),
        ("try:\n    import helpers\nexcept ImportError:\n    helpers = None", "helpers", "would need that file"),
        ("from .helpers import twice", "twice(1)", "would need that file"),
        ("import sys\nsys.path.append('..')\nimport further_up", "further_up", "would need that file"),
        ("from math import *", "sqrt(1)", "Import them by name"),
        ("", "from repros.compat import torch_since", "Move it there"),
    ],
)
def test_an_import_that_the_script_could_not_follow_is_refused(at_the_top, inside, reason, tmp_path):
    path = with_imports(tmp_path, at_the_top, inside)
    with pytest.raises(WrongCall, match=f"case.py, line [0-9]+: cannot export .*{reason}"):
        script(catalog.select_variant(f"{path}:out-of-place")[0])


def test_a_neighbour_that_the_variant_never_uses_is_no_obstacle(tmp_path):
    (tmp_path / "packaging").mkdir()  # the installed one comes first
    path = with_imports(tmp_path, "from helpers import twice\nimport packaging", "twice(1)")
    assert "helpers" not in script(catalog.select_variant(str(path))[0])


def test_a_script_that_needs_cuda_says_so_and_does_not_pass_without_it(tmp_path):
    path = with_template(tmp_path, '"overwritten")]', '"overwritten", where={"device": "cuda"})], cuda_only=True')
    trial = catalog.select_variant(path)[0]
    assert "# Needs CUDA.\n# Expected to fail" in script(trial)
    assert "without error" not in script(trial)
    assert "needs CUDA" in str(run_exported(trial, tmp_path))


def added_lines(trial, text):
    """All but the case's own: its imports and statements that the script has, and their blank lines that it keeps."""
    source = trial.path.read_text()
    lines, kept = source.split("\n"), ast.parse(text).body
    gap, own = 2 if "\n\n\n" in text else 1, 0
    names = {name for each in kept for name in defined_by(each) if not isinstance(each, ast.For)}
    imports = {tuple(ast.unparse(each).split()[:2]) for each in kept}
    for each in ast.parse(source).body:
        if isinstance(each, ast.Import | ast.ImportFrom):
            own += tuple(ast.unparse(each).split()[:2]) in imports
        elif defined_by(each) & names:
            first = min(node.lineno for node in [each, *getattr(each, "decorator_list", [])]) - 1
            own += each.end_lineno - first + sum(not any(lines[first - n : first]) for n in range(1, gap + 1))
    return text.count("\n") - own


# A user's script that compares an optimizer's state may run over the limit.
COMPARES_STATE = {"comparing:adam [bf16]": 33}
USERS_CASES = ["export/short_case.py", "export/comparing_case.py", "released/documented_case.py", TEMPLATE]


@pytest.mark.parametrize("selector", [found.case.name for found in catalog.built_in()] + USERS_CASES, ids=str)
def test_a_script_for_one_process_adds_at_most_25_lines(selector):
    selector = str(TESTS / selector) if selector in USERS_CASES else selector
    for trial in (each for each in catalog.select([selector], candidates=True) if each.setup.ranks < 2):
        text = script(trial)
        assert added_lines(trial, text) <= COMPARES_STATE.get(trial.name, 25), text
        assert max(map(len, text.split("\n"))) <= 120, text


@pytest.mark.slow
def test_every_trial_exports_with_no_loose_name(tmp_path):
    for trial in catalog.select(candidates=True):
        text = script(trial)
        assert "repros" not in text and max(map(len, text.split("\n"))) <= 120
        assert added_lines(trial, text) <= 140, trial.name
        (tmp_path / f"{trial.case.name}-{trial.id}.py").write_text(text)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F,E7", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.end_to_end("new")
def test_a_new_case_runs_and_exports_as_it_is(cli, cpu_suite):
    assert cli("new", "stale-mask").returncode == 0
    path = cli.folder / "stale_mask.py"
    results = [cpu_suite.run(trial) for trial in catalog.select([str(path)])]
    assert [result.outcome for result in results] == ["reproduced"] * 2 + ["clean"] * 3
    assert {result.case for result in results} == {"stale-mask"}
    assert "is at version 1" in str(run_exported(catalog.select_variant(str(path))[0], cli.folder))

    path.write_text(path.read_text() + "# my work\n")
    for arguments in (["new", "stale-mask"], ["new", "../up"], ["new", "uniformer-dpe"], ["export", path, "-o", path]):
        assert cli(*arguments).returncode == 2
    assert path.read_text().endswith("# my work\n")


def test_a_new_case_can_start_from_any_built_in_one(cli, cpu_suite):
    assert cli("new", "my-hang", "--like", "rank-skips-batch").returncode == 0
    result = cpu_suite.run(catalog.select_variant(str(cli.folder / "my_hang.py"))[0])
    assert (result.case, result.outcome) == ("my-hang", "reproduced")
    for number, found in enumerate(catalog.built_in()):
        assert catalog.read(write_case(f"mine-{number}", cli.folder, found.case.name)).case.name == f"mine-{number}"
    for like, message in {"rank-skips": "Did you mean", "rank-skips-batch:agree": "whole built-in case"}.items():
        with pytest.raises(WrongCall, match=message):
            write_case("other", cli.folder, like)


def test_the_script_is_plain_torch_with_the_cases_comments():
    text = script(catalog.select_variant(f"{TESTS}/export/short_case.py")[0])
    assert "        critic(fake.detach() if cut else fake).mean().backward()  # FAULT\n" in text
    assert not re.search(r"\brun\b", text)


@pytest.mark.parametrize(
    ("old", "new", "is_rewritten"),
    [
        ("from torch import Tensor, nn", "import torch.nn as nn\nfrom torch import Tensor", True),
        ("run.step()", "step = run.step; step(clip=None)", True),
        ("run.step()", "CLIP = None\n        run.step(clip=CLIP)", True),
        ("run.step()", "[run][0].step()", False),
        ("run.step()", "assert run.setup == PLAIN", False),
        ("run.step()", 'getattr(run, "step")()', False),
        ("run.step()", "(lambda r: r.step())(run)", False),
        ("run.step()", "run.rate = 0.1; run.step()", False),
        ("run.step()", 'run.step(); (lambda run: run.upper())("a name")', False),
        ("Model(run, activation)", "partial(Model, run)(activation)", False),
        ("Model(run, activation)", "Model(activation=activation, run=run)", False),
        ("def train(run: Run,", "def train(run: Run = None,", False),
    ],
)
def test_a_case_exports_however_it_uses_the_run(old, new, is_rewritten, tmp_path):
    trial = catalog.select_variant(f"{with_template(tmp_path, old, new)}:out-of-place")[0]
    assert ("class Run:" not in script(trial)) == is_rewritten
    assert run_exported(trial, tmp_path) is None


def test_code_that_cannot_be_rewritten_stays_as_it_is():
    (trial,) = catalog.select([f"{TESTS}/export/hidden_case.py:reported"])
    assert re.search(r"(?s)class Net.*def in_a_dict.*?\n\n", trial.path.read_text())[0] in script(trial)
    assert not any("class Run:" in script(each) for each in catalog.select([f"{TESTS}/export/styles_case.py"]))


def test_a_lambda_cannot_be_exported(tmp_path):
    path = with_template(tmp_path, "activation=out_of_place", "activation=lambda x: x")
    with pytest.raises(WrongCall, match="use named functions"):
        script(catalog.select_variant(f"{path}:out-of-place")[0])


@pytest.mark.parametrize(
    "title", ["Positional encoding: buffer", "coding=latin-1 \u00e9", "word " * 25 + "decoding: x"]
)
def test_a_title_stays_a_comment(title, tmp_path):
    path = write_case("mine", tmp_path)
    path.write_text(path.read_text().replace("One line on what fails", title), encoding="utf-8")
    text = script(catalog.select_variant(str(path))[0])
    assert decode_source(text.encode()) == text
