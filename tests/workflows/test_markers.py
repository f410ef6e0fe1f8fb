import re
from pathlib import Path

from typer.main import get_command

from repros.cli.app import app


def test_a_bare_pytest_tries_every_command_end_to_end():
    text = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    marked = set(re.findall(r'"(.+?)"', " ".join(re.findall(r"mark\.end_to_end\((.*?)\)", text))))
    assert marked == {*get_command(app).commands, "--repros-cases", "--repros-explain"}
