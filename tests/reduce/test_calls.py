"""What is refused, and that nothing is lost then."""

import sys

import pytest

PYTHON = sys.executable


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "Give the job's command"),
        (["--", "missing.py"], "There is no script at missing.py"),
        (["--kind", "wrong-mode", "--", PYTHON, "faults.py"], "Choose from: overwritten"),
        (["-o", "faults.py", "--", PYTHON, "faults.py"], "would overwrite an input"),
        (["-o", "project/model.py", "--", PYTHON, "project/train.py"], "may be one of the job's own files"),
        (["--report", "reports.py", "--", PYTHON, "faults.py"], "may be one of the job's own files"),
        (["--report", "repro.py", "--", PYTHON, "faults.py"], "name the same file"),
    ],
)
def test_a_wrong_call(reduce, cli, arguments, says):
    before = {each: each.read_bytes() for each in cli.folder.rglob("*.py")}
    done = reduce(*arguments)
    assert (done.returncode, done.json) == (2, None)
    assert says in done.stdout
    assert {each: each.read_bytes() for each in cli.folder.rglob("*.py")} == before


def test_an_empty_file_of_a_package_is_kept(reduce, cli):
    (cli.folder / "project/__init__.py").touch()
    done = reduce("-o", "project/__init__.py", "--", PYTHON, "project/train.py")
    assert (done.returncode, (cli.folder / "project/__init__.py").read_text()) == (2, "")


def test_a_file_that_the_job_makes_is_kept(reduce, cli):
    done = reduce("--report", "made.md", "--", "sh", "-c", "echo its own > made.md")
    assert (done.returncode, (cli.folder / "made.md").read_text()) == (2, "its own\n")


def test_a_failure_that_is_not_torchs(reduce):
    for _ in range(2):  # its own JSON file is replaced
        done = reduce("--", PYTHON, "-c", "import sys; sys.exit(str(sys.argv))", "--token", "s3cr3tvalue")
        assert (done.returncode, done.script) == (3, None)
        assert "exited with code 1" in done.json["error"]
        assert "'--token', 'REDACTED'" in done.json["error"]


def test_a_job_that_outlasts_the_time(reduce):
    done = reduce("--timeout", "0.2", "--", "sleep", "60")
    assert (done.returncode, done.script) == (3, None)
    assert "Give --steps, or raise --timeout" in done.stdout
