"""What the pytest plugin costs another project. Run: python benchmarks/plugin.py"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from measure import Table, command_medians

COUNT = 500
TRAINING = f"""
import pytest, torch

@pytest.mark.parametrize("seed", range({COUNT}))
def test_step(seed):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
"""


def pytest_of(test: Path, text: str) -> list[str | Path]:
    test.write_text(text)
    return [sys.executable, "-m", "pytest", "-q", "--rootdir", test.parent, test]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Table() as table:
        empty = pytest_of(Path(folder, "test_empty.py"), "def test_nothing(): pass")
        times = command_medians({"loaded": empty, "unloaded": [*empty, "-p", "no:repros"]}, rounds=11)
        baseline = f"`-p no:repros` {times['unloaded']:.2f} s"
        table.row("One empty test, with the plugin unasked", f"{times['loaded']:.2f} s", baseline, "", None)

        training = pytest_of(Path(folder, "test_training.py"), TRAINING)
        times = command_medians({"watched": [*training, "--repros-explain"], "plain": training}, rounds=3)
        each = (times["watched"] - times["plain"]) / COUNT * 1000
        measured, baseline = f"{times['watched']:.1f} s, {each:.0f} ms more each", f"plain {times['plain']:.1f} s"
        table.row(f"{COUNT} tests of one tiny step, under `--repros-explain`", measured, baseline, "", None)
