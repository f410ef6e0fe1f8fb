import pytest

import repros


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
