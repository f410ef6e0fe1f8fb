import json
import subprocess
import sys
from pathlib import Path

import pytest

from repros.suite import catalog
from repros.suite.report import result_file
from repros.suite.report.case_text import affected
from tests.execution.untidy import CASE as UNTIDY

ROOT = Path(__file__).parent.parent.parent


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["show", "uniformer-dpe"], ["export", "uniformer-dpe"]])
def test_these_do_not_import_torch(cli, arguments):
    cli.write("torch/__init__.py", "raise SystemExit('torch was imported')")
    done = cli(*arguments)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.end_to_end("list")
def test_list_names_every_case(cli):
    assert [line.split()[0] for line in cli("list").stdout.splitlines()[1:]] == [
        f.case.name for f in catalog.built_in()
    ]


@pytest.mark.parametrize(
    ("name", "releases"),
    [
        ("checkpoint-cache-grows", "every torch"),
        ("triton-overwrites-saved", "every torch with triton>=3.2"),
        ("saved-tensors-twice", "torch>=1.12,<1.13, torch>=2.1"),
    ],
)
def test_ranges_are_joined_only_where_they_meet(name, releases):
    assert affected(catalog.find(name)[0].case) == releases


@pytest.mark.end_to_end("show")
def test_show_tells_the_whole_story(cli):
    shown = " ".join(cli("show", "poseguider-batchnorm").stdout.split())
    for part in (
        "Open-AnimateAnyone/issues/37",
        "torch<2.12",
        "DDP broadcasts",
        "model(views[1])",
        "sync-batchnorm (needs CUDA)",
    ):
        assert part in shown


@pytest.mark.parametrize(
    "arguments",
    [
        ["--json", "absent/out.json"],
        ["--json", "."],
        ["absent"],
        ["--setup", "fp8"],
        ["--timeout", "nan"],
        ["--device", "tpu"],
        ["-n", "0"],
        ["-n", "many"],
        ["--processes", "stale"],
    ],
)
def test_a_wrong_run_is_refused_before_any_work(cli, arguments):
    done = cli("run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "importing torch" not in done.stderr


def test_a_case_file_is_never_overwritten_and_never_hides_a_module(cli):
    assert cli("new", "mine").returncode == 0
    text = (cli.folder / "mine.py").read_text()
    assert cli("run", "mine.py", "--json", "mine.py").returncode == 2
    assert (cli.folder / "mine.py").read_text() == text
    assert "would hide the module random" in cli("new", "random").stderr


@pytest.mark.end_to_end("run")
def test_run_writes_the_documented_json(cli):
    setup = "fp16-scaler"
    done = cli(
        "run",
        "uniformer-dpe:reported",
        "--setup",
        setup,
        "--size",
        "reported",
        "--device",
        "cpu",
        "--json",
        "out.json",
        "-v",
    )
    assert done.returncode == 0
    assert done.stdout.startswith("cpu, gloo, Python")
    document = json.loads((cli.folder / "out.json").read_text())
    (batch,) = document["runs"]
    (result,) = batch["results"]
    assert (document["format"], batch["device"], batch["python"]) == (1, "cpu", sys.version.split()[0])
    assert result["setup"] == {"dtype": "float16", "ranks": 0, "scaler": True, "checkpoint": "none", "size": "reported"}
    assert [result[name] for name in ("case", "variant", "role", "outcome", "expected")] == [
        "uniformer-dpe",
        "reported",
        "failure",
        "reproduced",
        "reproduced",
    ]
    assert "HalfTensor [4, 768, 8, 14, 14]" in result["detail"]
    assert "HalfTensor [4, 768, 8, 14, 14]" in done.stdout


@pytest.mark.slow
def test_asking_for_a_missing_gpu_fails_at_once(cli):
    for command in (["run"], ["matrix", "--torch", "latest"], ["bisect", "uniformer-dpe"]):
        done = cli(*command, "--device", "cuda")
        assert (done.returncode, done.stdout) == (3, "")
        assert "--device cuda, but" in done.stderr


def test_side_by_side_keeps_the_order_and_no_answer_is_no_surprise(cli, repros_run):
    selectors = ["inplace-activation:reported", f"{UNTIDY}:no-memory", "ddp-ready-twice:static-graph"]
    done = repros_run(*selectors, "-n", "3", "-v", "--json", "out.json")
    assert done.returncode == 3
    names = [trial.name for trial in catalog.select(selectors)]
    assert [" ".join(line.split()[1:3]) for line in done.stdout.splitlines()[1 : 1 + len(names)]] == names
    assert "1 got no answer: the GPU ran out of memory." in done.stdout
    assert done.stdout.endswith("1 with no answer, 0 surprises\n")
    (batch,) = result_file.load(cli.folder / "out.json")
    assert [result.name for result in batch.results] == names
    assert {(r.case == "untidy", r.processes) for r in batch.results} == {(False, "kept"), (True, "fresh")}
    assert batch.untested.startswith("1 of its setups got no answer: the GPU ran out of memory")
    assert cli("report", "out.json").returncode == 3


def run_pytest(cli, *arguments):
    variables = {
        name: value
        for name, value in cli.variables.items()
        if not name.startswith(("PYTEST_XDIST_WORKER", "PYTEST_ADDOPTS"))
    }
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.mark.slow
def test_pytest_in_parallel_explains_and_writes_results(cli):
    cli.variables["PYTEST_XDIST_AUTO_NUM_WORKERS"] = "1"
    results, junit = cli.folder / "out.json", cli.folder / "junit.xml"
    markers = "repros_failure and repros_full_stack and not repros_fsdp"
    selection = ["tests/test_uniformer_dpe.py", "-m", markers, "-k", "reported"]
    done = run_pytest(cli, *selection, "-n", "auto", "--repros-findings", "--json", results, "--junitxml", junit)
    assert done.returncode == 0, done.stdout
    assert "1 worker [2 items]" in done.stdout
    assert "tokens[1:] = tokens[1:] + as_patches(position)" in done.stdout
    assert "test_uniformer_dpe[failure-reported-fp16-2ranks-scaler-reentrant]" in junit.read_text()
    assert "2 reproduced, 0 surprises" in cli("report", results).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "cuda", "-n", "auto"], "finds no usable GPU"), (["-k", "sync-batchnorm"], "everything was skipped")],
)
@pytest.mark.slow
def test_pytest_fails_when_it_has_no_answer(cli, arguments, message):
    done = run_pytest(cli, "tests/test_poseguider_batchnorm.py", *arguments)
    assert done.returncode == 3
    assert message in done.stdout + done.stderr


@pytest.mark.slow
def test_pytest_tells_of_no_answer_and_of_a_leak(cli):
    cli.write("pytest.ini", "[pytest]\n")
    variants = [f"{UNTIDY}:{name}" for name in ("unknown-to-us", "sound", "no-memory")]
    body = "def test_{}(repros_result):\n    assert repros_result.outcome == repros_result.expected\n"
    tests = "".join(f"@pytest.mark.repros_case({variant!r})\n{body.format(at)}" for at, variant in enumerate(variants))
    path, results = cli.write("test_mine.py", f"import pytest\n{tests}"), cli.folder / "out.json"
    done = run_pytest(cli, "-p", "conftest", path, "--processes", "kept", f"--json={results}")
    assert done.returncode == 3, done.stdout
    assert "2 passed, 1 skipped" in done.stdout
    assert "repros: 1 of the tests got no answer: the GPU ran out of memory" in done.stdout
    assert "untidy:sound [fp32] was error (AssertionError: poisoned) on kept ranks" in done.stdout
    assert "no answer" in result_file.load(results)[0].untested


def test_a_case_of_ones_own_that_is_given_by_name_points_to_its_file(cli):
    cli("new", "my-case")
    done = cli("show", "my-case")
    assert (done.returncode, "by its file: my_case.py" in done.stderr) == (2, True)


def test_the_help_holds_no_note_to_pytest(cli):
    assert "PYTEST" not in cli("--help").stdout
