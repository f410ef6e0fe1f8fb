"""`pytest --repros-cases` and the marker `repros_case`, in somebody else's project."""

import os
from pathlib import Path

import pytest

from repros.suite import catalog
from repros.suite.report import result_file
from tests.host.variables import with_python_path

ROOT = Path(__file__).parents[2]
TEMPLATE = (ROOT / "repros/suite/new/template.py").read_text()
OWN_TEST = """
    import pytest

    @pytest.mark.repros_case("my_case.py")
    def test_mine(repros_result, repros_check_cause):
        assert repros_result.outcome == repros_result.expected, repros_result.account()
        repros_check_cause()
"""


def collected(done):
    return {line.removeprefix("repros::") for line in done.outlines if line.startswith("repros::")}


def names(trials):
    return {f"{trial.case.name}[{trial.id}]" for trial in trials}


def test_the_catalogue_is_collected_beside_the_projects_tests(project, run):
    project.makepyfile(test_theirs="def test_it(): pass")
    listing = ["--repros-cases", "--collect-only", "-q", "--strict-markers"]
    done = run(*listing)
    assert collected(done) == names(catalog.select())
    assert "test_theirs.py::test_it" in done.outlines
    assert collected(run(*listing, "--repros-candidates")) == names(catalog.select(candidates=True))
    fixes = [trial for trial in catalog.select() if trial.variant.role == "fix" and trial.setup.full_stack]
    assert collected(run(*listing, "-m", "repros_fix and repros_full_stack")) == names(fixes)


@pytest.mark.end_to_end("--repros-cases")
def test_it_runs_with_the_same_json_and_junit(project, run):
    project.makeconftest("""
        import pytest

        @pytest.fixture(autouse=True)
        def their_database(): raise ConnectionError
    """)
    done = run("--repros-cases", "-n", "2", "-k", "sqrt-of-zero", "--repros-json=results.json")
    trials = catalog.select(["sqrt-of-zero"])
    assert (done.ret, done.outcomes) == (0, dict.fromkeys(names(trials), "passed"))
    (batch,) = result_file.load(project.path / "results.json")
    assert (batch.device, len(batch.results)) == ("cpu", len(trials))
    assert {result.outcome for result in batch.results} == {"reproduced", "clean"}


@pytest.mark.slow
def test_a_surprise_says_how_to_rerun_it_and_is_remembered(run):
    name = "sqrt-of-zero[fix-vector-norm-fp32]"
    done = run("--repros-cases", "-k", name, "--repros-setup-timeout=0.001")
    assert (done.ret, done.outcomes) == (1, {name: "failure"})
    assert "repros run sqrt-of-zero:vector-norm --setup fp32" in done.reports[name]
    assert collected(run("--repros-cases", "--last-failed", "--collect-only", "-q")) == {name}


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2", "auto"])
def test_a_missing_gpu_is_no_answer(workers, run):
    done = run("--repros-cases", "-n", workers, "--repros-device", "cuda")
    assert (done.ret, done.outcomes) == (3, {})
    assert "repros: " in done.text
    assert "Traceback" not in done.text


@pytest.mark.slow
def test_the_projects_passing_tests_cannot_answer_for_skipped_cases(project, run):
    project.makepyfile("def test_theirs(): pass")
    done = run("--repros-cases", "--repros-candidates", "-k", "theirs or (offload-race and reported)")
    assert (done.ret, set(done.outcomes.values())) == (3, {"passed", "skipped"})
    assert "repros: every case was skipped, so none was tested" in done.outlines


@pytest.mark.slow
def test_workers_are_placed_on_the_gpus(project, run, driver, monkeypatch):
    pretended = {"LD_PRELOAD": driver, "STAND_IN_GPUS": "2", "STAND_IN_EXCLUSIVE": "1"}
    pretended |= {"PRETEND_FOLDER": str(project.path)}
    for name, value in with_python_path(os.environ | pretended, ROOT / "tests/host/pretend_cuda").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    project.makeconftest("def pytest_xdist_auto_num_workers(): return 3")
    done = run("--repros-cases", "-n", "auto", "--repros-device", "cuda", "-k", "ddp-ready-twice")
    assert (done.ret, set(done.outcomes.values())) == (0, {"passed"})
    done.stdout.fnmatch_lines(
        ["repros: cuda (2 x Stand-in*", "1 worker *"]
    )  # two exclusive GPUs hold one pair of ranks
    calls = (project.path / "calls").read_text().splitlines()
    assert {"rank context 0", "rank context 1", "rank group nccl 2 1"} <= set(calls)


@pytest.mark.slow
def test_a_case_of_ones_own(project, run):
    folder = project.mkdir("tests")
    (folder / "my_case.py").write_text(TEMPLATE)
    project.makepyfile(**{"tests/test_mine": OWN_TEST})
    done = run("--strict-markers", "--repros-explain", "-k", "fp32")  # a case's fault is no finding against its test
    assert (done.ret, set(done.outcomes.values())) == (0, {"passed"})
    assert "test_mine[failure-reported-fp32]" in done.outcomes

    (folder / "my_case.py").write_text(TEMPLATE.replace("gate += 1", "gate = gate + 1"))
    done = run("-k", "reported-fp32")
    assert (done.ret, done.outcomes) == (1, {"test_mine[failure-reported-fp32]": "failure"})

    (folder / "my_case.py").write_text(TEMPLATE.replace("# FAULT", "#").replace("# SAVED", "# FAULT"))
    assert "did not blame a line marked # FAULT" in run("-k", "reported-fp32").text


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (OWN_TEST, "my_case.py"),
        (OWN_TEST.replace("my_case.py", "sqrt-of-zer"), "sqrt-of-zero"),
        ("import pytest\n@pytest.mark.repros_case('sqrt-of-zero')\ndef test_it(): pass", "never runs its case"),
        (OWN_TEST.replace('("my_case.py")', ""), "give its case by position"),
        (OWN_TEST.replace('("my_case.py")', '(file="my_case.py")'), "give its case by position"),
        ("def test_it(repros_result): pass", "This test has no case"),
    ],
    ids=["no file", "a typo", "no fixture", "bare", "keyword", "no marker"],
)
def test_a_test_that_cannot_find_its_case_says_why(test, cause, project, run):
    project.makepyfile(test)
    done = run()
    assert set(done.outcomes.values()) == {"error"}
    assert cause in done.text


@pytest.mark.slow
def test_this_repository_keeps_its_short_spellings(project, run):
    project.makeconftest((ROOT / "conftest.py").read_text())
    project.makepyfile("""
        import pytest

        @pytest.mark.repros_case("sqrt-of-zero:reported")
        def test_case(repros_result, suite):
            assert (repros_result.outcome, suite.timeout) == ("reproduced", 99)

        def test_other():
            pass
    """)
    flags = ["--device=cpu", "--size=small", "--processes=fresh", "--setup-timeout=99", "--json=results.json"]
    done = run(*flags, "--strict-markers", "-m", "case and not repros_ddp")
    assert (done.ret, done.outcomes) == (0, {"test_case[failure-reported-fp32]": "passed"})
    assert result_file.load(project.path / "results.json")[0].results[0].processes == "fresh"


FAILS_AT_FIRST = """
    if not os.path.exists({flag!r}):
        open({flag!r}, "w").close()
        raise OSError("a hiccup")
    model = run.prepare("""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_the_result_file_has_a_reruns_last_attempt_and_says_so(workers, project, run, cli):
    flaky = FAILS_AT_FIRST.format(flag=str(project.path / "flag"))
    case = TEMPLATE.replace("\n    model = run.prepare(", flaky).replace("from functools", "import os\nfrom functools")
    (project.path / "my_case.py").write_text(case)
    project.makepyfile(OWN_TEST)
    rerunning = ["-p", "pytest_rerunfailures", "--reruns=2", "-n", workers]
    done = run(*rerunning, "-k", "reported-fp32", "--repros-json=results.json")
    assert (done.ret, done.parseoutcomes()["rerun"]) == (0, 1)
    ((result,),) = (batch.results for batch in result_file.load(project.path / "results.json"))
    (earlier,) = result.earlier_attempts
    assert (result.outcome, earlier.startswith("error ("), "a hiccup" in earlier) == ("reproduced", True, True)
    report = cli("report", project.path / "results.json")
    assert report.returncode == 0
    for text in (done.text, report.stdout):
        assert "new-case:reported [fp32] was run again by pytest, and was then reproduced. Earlier: error" in text


@pytest.mark.slow
def test_a_rerun_that_fails_too_and_one_of_the_catalogue(project, run):
    flags = ["--repros-cases", "-k", "sqrt-of-zero[fix-vector-norm-fp32]", "--repros-setup-timeout=0.001"]
    done = run("-p", "pytest_rerunfailures", "--reruns=2", *flags, "--repros-json=results.json")
    ((result,),) = (batch.results for batch in result_file.load(project.path / "results.json"))
    assert (done.ret, result.outcome, len(result.earlier_attempts)) == (1, "error", 2)
