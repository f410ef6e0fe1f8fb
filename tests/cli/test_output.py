"""Users' text stays text, is cut between words, and a file that cannot be written costs no verdict."""

import pytest

from repros.base import files
from repros.base.errors import WrongCall
from repros.base.text import first_part, inert, last_part, one_line
from repros.explainer.explanation import say
from repros.harness import PLAIN
from repros.releases.bisect.conclusion import Conclusion, Probe
from repros.suite.new import write_case
from repros.suite.report import markdown, result_file
from repros.suite.results import Batch, Result
from tests.host.commands import in_this_process

COMMANDS = "boom\n::error::one\n   ::stop-commands::two\nand ##[error]three"
RESULT = Result("a-case", "reported", "failure", PLAIN, "error", "clean", COMMANDS, traceback=COMMANDS)


def assert_inert(log):
    """GitHub takes the indent off a line first, and obeys the older form anywhere."""
    assert "error::" in log and "##[" not in log
    assert not any(line.lstrip().startswith("::") for line in log.splitlines())


def test_no_line_is_a_command_to_github(cli, capsys):
    result_file.save(cli.folder / "in.json", [Batch({}, "", "cpu", [RESULT], warnings=[COMMANDS])])
    assert_inert(cli("report", "in.json").stdout)
    assert_inert(cli("show", "a\n::error::b.py").stderr)
    path = write_case("mine", cli.folder)
    path.write_text(path.read_text().replace("Say in a paragraph", "::error::wrapped " * 40))
    assert_inert(cli("show", "mine.py").stdout)
    say(COMMANDS)
    assert_inert(capsys.readouterr().err)
    assert_inert(RESULT.account())


@pytest.mark.parametrize("text", ["x[\n    ::2, ::2]", "at::native::add", "test_a.py::Class::test", "## [a]"])
def test_other_text_is_left_as_it_is(text):
    assert inert(text) == text


def test_text_is_cut_between_lines_or_else_words():
    lines = "\n".join(f"line number {each}" for each in range(2000))
    for limit in range(40, 70):
        assert set(first_part(lines, limit).splitlines()) < set(lines.splitlines())
        assert set(last_part(lines, limit).splitlines()) - set(lines.splitlines()) == {"..."}
        assert set(one_line("several words " * 9, limit).removesuffix("...").split()) == {"several", "words"}
        assert len(last_part(lines, limit)) <= len(one_line("x" * 99, limit)) == limit
    assert set(markdown.block(lines).splitlines()) - set(lines.splitlines()) == {"```text", "...", "```"}


def test_a_command_to_repeat_keeps_its_lines():
    probes = [Probe(version, "old", "", "cpu", "") for version in "12"]
    command = "repros bisect -- python -c 'if 1:\n    pass'"
    assert f"```text\n{command}\n```" in Conclusion("torch", probes=probes).paragraph("it", None, command)


@pytest.fixture
def full_disk(monkeypatch):
    write = files.write_text

    def refuse(path, text):
        if path.stem == "full":
            raise WrongCall("No space left on device")
        write(path, text)

    monkeypatch.setattr(files, "write_text", refuse)


def test_run_prints_its_verdicts_on_a_full_disk(repros_run, full_disk):
    done = repros_run("sqrt-of-zero:reported", "--setup", "fp32", "--json", "full.json")
    assert done.returncode == 2 and done.stdout.endswith("1 reproduced, 0 surprises\nNo space left on device\n")


def test_report_prints_its_table_and_writes_what_it_can(tmp_path, capsys, full_disk):
    result_file.save(tmp_path / "in.json", [Batch({}, "", "cpu", [RESULT])])
    outputs = ["--markdown", tmp_path / "full.md", "--html", tmp_path / "page.html"]
    done = in_this_process(["report", tmp_path / "in.json", *outputs], capsys)
    assert done.returncode == 2 and "1 surprise" in done.stdout and (tmp_path / "page.html").exists()


@pytest.mark.parametrize("words", [["list"], ["export", "uniformer-dpe"]])
def test_a_full_standard_output_is_a_plain_error(words, cli):
    with open("/dev/full", "wb") as full:
        process = cli.start(*words, stdout=full)
        _, printed = process.communicate()
    assert process.returncode == 2
    assert printed == b"repros: Cannot write to standard output: No space left on device. Send it elsewhere.\n"
