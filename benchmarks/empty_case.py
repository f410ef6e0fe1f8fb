"""Two ranks that do next to nothing, to time what it costs to start a setup."""

from torch import nn

from repros.harness import TWO_RANKS, Case, Fails, Raises, failure
from repros.harness.run import Run


def stop(run: Run) -> None:
    run.prepare(nn.Linear(1, 1))
    raise StopIteration("started")


CASE = Case(
    "empty",
    "Nothing",
    report="none",
    reference=stop,
    variants=[failure("reported", "Stops at once.", stop, [TWO_RANKS], [Fails(Raises("StopIteration", "started"))])],
)
