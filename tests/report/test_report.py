import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from repros.base.errors import WrongCall
from repros.harness import PLAIN
from repros.suite.report import grid, markdown, page, result_file, terminal
from repros.suite.results import Batch, Result, exit_code

STORED = Path(__file__).with_name("format-1.json")
HOSTILE = "<script>x</script> | \\| ``` [link](http://a.example) [bold red]@team\x1b[2J\n# heading\n````"
REPRODUCED = Result(
    "a-case", "reported", "failure", PLAIN, "reproduced", "reproduced", "the message", rerun="repros run a"
)


def batch(version, *results, **fields):
    return Batch({"torch": version}, "3.11.7", "cpu", list(results), **fields)


def statuses(table):
    return {name: [cell.status for cell in cells] for name, cells in table.rows.items()}


def test_releases_are_in_version_order_and_surprises_come_first():
    clean = replace(REPRODUCED, outcome="clean", expected="clean")
    broken_fix = Result("z-case", "clone", "fix", PLAIN, "error", "clean")
    table = grid.arrange(
        [
            batch("2.10.0+cpu", clean, broken_fix),
            batch("2.9.1", REPRODUCED, replace(clean, variant="other")),
            batch("2.0.1", untested="no wheel"),
        ]
    )
    assert [column.title for column in table.columns] == ["2.0.1", "2.9.1", "2.10.0"]
    assert list(statuses(table).items()) == [
        ("z-case", ["untested", "untested", "surprise"]),
        ("a-case", ["untested", "reproduced", "clean"]),
        ("a-case:other", ["untested", "clean", "untested"]),
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_a_run_that_was_cut_short_shows_in_either_order(step):
    skipped = replace(REPRODUCED, outcome="skipped")
    batches = [batch("2.9.1", skipped, untested="interrupted"), batch("2.9.1", REPRODUCED)][::step]
    (column,) = grid.arrange(batches).columns
    assert (column.batch.untested, column.batch.results, exit_code([column.batch])) == ("interrupted", [REPRODUCED], 3)


def test_every_renderer_shows_a_warning():
    table = grid.arrange([batch(version, REPRODUCED, warnings=["no dates"]) for version in ("2.8.0", "2.9.1")])
    assert table.warnings == [("2.8.0, 2.9.1", "no dates")]
    assert "no dates" in markdown.render(table)
    assert "no dates" in page.render(table)


def test_merging_joins_shards_keeps_environments_apart_and_hides_no_surprise():
    gone, other = replace(REPRODUCED, outcome="clean"), replace(REPRODUCED, case="b-case")
    table = grid.arrange(
        [batch("2.9.1", gone), batch("2.9.1", REPRODUCED, other), replace(batch("2.9.1", other), device="cuda")]
    )
    assert [column.title for column in table.columns] == ["2.9.1 cpu", "2.9.1 cuda"]
    assert statuses(table) == {"a-case": ["surprise", "untested"], "b-case": ["reproduced", "reproduced"]}


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def table_with(text):
    result = Result(text, text, "failure", PLAIN, "error", "clean", text, traceback=text, rerun=text)
    return grid.arrange([Batch({"torch": text}, text, text, [result], untested=text)])


@pytest.mark.parametrize(
    "render",
    [page.render, lambda table: MarkdownIt().enable("table").render(markdown.render(table))],
    ids=["html", "markdown"],
)
def test_text_from_a_result_adds_no_element(render):
    hostile, harmless = Tags(render(table_with(HOSTILE + '" onclick="x'))), Tags(render(table_with("plain")))
    assert hostile.tags == harmless.tags
    assert "<script>x</script> | \\| ``` [link]" in hostile.text


def test_text_from_a_result_does_not_drive_the_terminal():
    output = io.StringIO()
    terminal.print_grid(Console(file=output, width=300), table_with(HOSTILE))
    assert "[bold red]@team" in output.getvalue()
    assert "\x1b" not in output.getvalue()


def test_each_cell_of_the_page_opens_to_its_message_and_rerun_line():
    html = page.render(grid.arrange([batch("2.9.1", REPRODUCED)]))
    assert 'popovertarget="c1-1"' in html
    panel = html.partition('<div popover id="c1-1">')[2].partition("</div>")[0]
    assert "the message" in panel and "repros run a" in panel
    assert not {"script", "link", "img"} & {tag for tag, _ in Tags(html).tags}


def test_an_ascii_terminal_does_not_show_a_reproduction_as_untested(cli):
    cli.variables["PYTHONIOENCODING"] = "ascii"
    shown = " ".join(cli("report", STORED).stdout.split())
    assert "uniformer-dpe x ! surprise x reproduced o clean" in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_format_1_file_opens_whole(tmp_path, encoding):
    stored = json.loads(STORED.read_text())
    stored["runs"][0]["results"][0]["added_later"] = 1
    (tmp_path / "in.json").write_text(json.dumps(stored), encoding=encoding)
    result_file.save(tmp_path / "out.json", result_file.load(tmp_path / "in.json"))
    (written,), (original,) = (json.loads(path.read_text())["runs"] for path in (tmp_path / "out.json", STORED))
    assert original["results"][0].items() <= written["results"][0].items()
    assert (written["packages"], written["python"]) == (original["packages"], original["python"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade repros"),
        ('"format": 1', '"format": "1"', '"format" is not a number'),
        ('"runs"', '"probes"', 'no "runs" list'),
        ('"outcome": "reproduced"', '"outcome": "fine"', "\"outcome\" is 'fine'"),
        ('"ranks": 2', '"ranks": "2"', '"ranks" has the wrong type'),
        ('"case": "uniformer-dpe",', "", '"case" is missing'),
        ("}]}]}", "", "is not a result file"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "in.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(WrongCall, match=message):
        result_file.load(tmp_path / "in.json")


@pytest.mark.parametrize(
    ("batches", "code"),
    [
        ([batch("2.9.1", REPRODUCED)], 0),
        ([batch("2.9.1", replace(REPRODUCED, outcome="clean")), batch("2.0.1", untested="no wheel")], 1),
        ([batch("2.9.1", REPRODUCED), batch("2.0.1", untested="no wheel")], 3),
        ([], 3),
    ],
)
@pytest.mark.end_to_end("report")
def test_the_command_writes_both_forms_and_exits_by_the_results(cli, batches, code):
    result_file.save(cli.folder / "in.json", batches)
    assert cli("report", "in.json", "--markdown", "out.md", "--html", "out.html").returncode == code
    headline = grid.arrange(batches).headline
    assert headline in (cli.folder / "out.md").read_text()
    assert headline in (cli.folder / "out.html").read_text()


def test_an_input_is_never_overwritten(cli):
    cli.write("in.json", STORED.read_text())
    assert cli("report", "in.json", "--html", "in.json").returncode == 2
    assert (cli.folder / "in.json").read_text() == STORED.read_text()
