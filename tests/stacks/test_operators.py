"""Every differentiable operator in PyTorch's own database gives the same gradients under `explain`, and no alarm."""

import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.conftest import Process

pytestmark = pytest.mark.slow

# It needs a process of its own, since importing the database freezes torch's global flags.
PROGRAM = Path(__file__).parent / "programs" / "operators.py"
PARTS = 8


@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.sweep) for part in range(1, PARTS))])
def test_a_part_of_the_database(part, cli):
    process = Process([sys.executable, PROGRAM, str(part), str(PARTS)], env=cli.variables, stdout=PIPE, text=True)
    printed, _ = process.communicate()
    assert process.returncode == 0
    assert {line.partition(" ")[0] for line in printed.splitlines()} == {"passed"}, printed
