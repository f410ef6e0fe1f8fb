from pathlib import Path

from repros.suite import catalog

CASE = str(Path(__file__).with_name("untidy_case.py"))


def trial(variant, setup=None):
    return catalog.select([f"{CASE}:{variant}"], setup=setup)[0]


def run_kept(suite, variant, setup=None):
    result = suite.run(trial(variant, setup), processes="kept")
    assert (result.outcome, result.processes) == (result.expected, "kept"), result.leak or result.account()
    return result


def look(suite, setup=None):
    """Rank 0's process, and the state that a trial finds there."""
    _, pid, state = run_kept(suite, "reported", setup).detail.split(maxsplit=2)
    return int(pid), state
