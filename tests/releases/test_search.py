import math
import random

import pytest

from repros.releases.search import NEW, OLD, UNTESTABLE, Boundary, search


def searched(verdicts):
    """The result, and each probe's index and promised number of steps."""
    probes = []
    return search(len(verdicts), lambda index, left: probes.append((index, left)) or verdicts[index]), probes


@pytest.mark.parametrize(
    ("verdicts", "boundary"),
    [
        ("on", Boundary(0, 1)),
        ("ooonn", Boundary(2, 3)),
        ("?o?on?", Boundary(3, 4)),
        ("oo??nn", Boundary(1, 4)),
        ("oooo", None),
        ("?o?", None),
        ("??", None),
        ("", None),
    ],
)
def test_examples(verdicts, boundary):
    assert searched([{"o": OLD, "n": NEW, "?": UNTESTABLE}[each] for each in verdicts])[0] == boundary


def test_it_never_names_a_wrong_boundary_whatever_is_untestable():
    pick = random.Random(0)
    for _ in range(3000):
        count, gaps = pick.randint(2, 60), pick.random()
        change = pick.randrange(1, count)
        verdicts = [UNTESTABLE if pick.random() < gaps else OLD if at < change else NEW for at in range(count)]
        olds, news = ([at for at, verdict in enumerate(verdicts) if verdict == each] for each in (OLD, NEW))
        boundary, probes = searched(verdicts)
        assert boundary == (Boundary(olds[-1], news[0]) if olds and news else None), verdicts
        assert len({index for index, _ in probes}) == len(probes), verdicts


def test_it_probes_the_ends_first_and_keeps_its_bound_and_its_promises():
    for count in range(2, 130):
        for change in range(1, count):
            boundary, probes = searched([OLD] * change + [NEW] * (count - change))
            assert boundary == Boundary(change - 1, change)
            assert [index for index, _ in probes[:2]] == [0, count - 1]
            assert len(probes) <= math.ceil(math.log2(count)) + 2
            assert all(len(probes) - done <= left for done, (_, left) in enumerate(probes))
