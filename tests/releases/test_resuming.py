import json
import signal

import pytest

pytestmark = pytest.mark.slow

SUBJECT = """\
import pathlib, time, torch
with open("{0}/ran", "a") as log:
    print(torch.__version__, file=log)
stall = pathlib.Path("{0}/stall")
if torch.__version__ == "2.1.0" and stall.exists():
    stall.unlink()
    time.sleep(600)
"""


@pytest.fixture
def stalled(index, cli, elsewhere, eventually):
    """A matrix that has finished its first release and hangs in its second, and how to run the same again."""
    for version in ("2.0.0", "2.1.0"):
        index.add("torch", version)
    cli.write("subject.py", SUBJECT.format(elsewhere))
    cli.write("configs/model/config.yaml", "width: 8")
    ran, stall = elsewhere / "ran", elsewhere / "stall"
    stall.touch()
    arguments = ["--torch", "minors", "--", "python", "subject.py"]

    def again(*flags):
        ran.write_text("")
        done = cli("matrix", "--json", "out.json", *flags, *arguments)
        assert done.returncode == 0
        return ran.read_text().split(), done.stdout + done.stderr

    with cli.start("matrix", "--json", "part.json", *arguments) as process:
        eventually(lambda: not stall.exists())
        yield process, again
        process.kill()


def interrupt(process, number=signal.SIGINT):
    process.send_signal(number)
    process.communicate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_run_is_resumed_and_says_what_it_reused(stalled, cli, number):
    process, again = stalled
    interrupt(process, number)
    assert [len(run["results"]) for run in json.loads((cli.folder / "part.json").read_text())["runs"]] == [1, 0]
    ran, printed = again()
    assert ran == ["2.1.0"]
    reused, measured = (
        run["results"][0]["reused"] for run in json.loads((cli.folder / "out.json").read_text())["runs"]
    )
    assert (bool(reused), measured) == (True, "")
    assert f"on 2.0.0: reused 1 of 1 result from an interrupted run, measured from {reused} on" in printed
    assert again()[0] == ["2.0.0", "2.1.0"]  # a finished run is measured again


@pytest.mark.parametrize("change", ["config.yaml", "helper.py", "the variable BATCH", "--fresh"])
def test_nothing_is_reused_after_a_change(stalled, cli, change):
    process, again = stalled
    interrupt(process)
    if change == "config.yaml":
        cli.write("configs/model/config.yaml", "width: 9")
    elif change == "helper.py":
        cli.write("helper.py", "")
    elif change != "--fresh":
        cli.variables["BATCH"] = "2"
    ran, printed = again(change) if change == "--fresh" else again()
    assert ran == ["2.0.0", "2.1.0"]
    assert "from an interrupted run" not in printed
    assert change == "--fresh" or f"{change} has changed" in printed


def test_a_live_runs_progress_is_neither_used_nor_spoiled(stalled, cli):
    process, again = stalled
    assert again()[0] == ["2.0.0", "2.1.0"]
    interrupt(process)
    assert again()[0] == ["2.1.0"]
