import json

import pytest
import torch

import repros
from repros.watch import closely


@pytest.fixture(autouse=True)
def errors_of_ours(monkeypatch):
    """The guard hides these from the job, and must not hide them from a test. One that expects some clears the list."""
    notes, broke = [], repros.Explanation.broke
    monkeypatch.setattr(repros.Explanation, "broke", lambda self, text: (notes.append(text), broke(self, text)))
    yield notes
    assert notes == []


@pytest.fixture
def explained():
    """Runs a function under `explain`, and gives the findings and what it raised."""

    def run(program):
        error = None
        with repros.explain(quiet=True) as explanation:
            try:
                program()
            except Exception as raised:
                error = raised
        return explanation.findings, error

    return run


@pytest.fixture
def group(monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@pytest.fixture
def explain_script(cli):
    """Runs `repros explain` on a script's text. What comes back has the file's content in `json`."""

    def run(text, *command, **variables):
        cli.variables |= {"GLOO_SOCKET_IFNAME": "lo", **variables}
        cli.write("train.py", text)
        done = cli("explain", "--json", "out.json", *(command or ["train.py"]))
        done.json = json.loads((cli.folder / "out.json").read_text())
        return done

    return run


@pytest.fixture
def long_job(monkeypatch):
    """The budget for the close watch is spent after the first three steps, as it is for a large model."""
    monkeypatch.setattr(closely, "BUDGET", 0)
