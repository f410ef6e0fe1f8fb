"""Start each random generator of a Python from a known state, ahead of any seed that the script sets.

Like `startup`, it imports neither torch nor this package.
"""

from __future__ import annotations

import _random
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SEED = 0x5EED


def own_seed() -> int:
    """Ranks that set no seed draw different numbers, and that has to stay so."""
    if (rank := os.environ.get("RANK", "")).isdecimal():
        return SEED + int(rank)
    process = sys.modules.get("multiprocessing.process")
    number = process.current_process().name.rpartition("-")[2] if process else ""
    return SEED + (int(number) - 1 if number.isdecimal() else 0)


def seeders() -> dict[str, Callable[[Any], object]]:
    """What to call with each module, once it has been imported."""
    entropy = _random.Random(own_seed())  # in place of the system's
    for_a_fork = [0]

    def seed_python(random: Any) -> None:
        random.seed(own_seed())
        os.register_at_fork(after_in_child=lambda: random.seed(for_a_fork[0]))

    def seed_numpy(random: Any) -> None:
        random.seed(own_seed())
        random.bit_generator.randbits = entropy.getrandbits  # for default_rng()

    os.register_at_fork(
        before=lambda: for_a_fork.__setitem__(0, entropy.getrandbits(64)),
        after_in_child=lambda: entropy.seed(for_a_fork[0] + 1),
    )
    return {"random": seed_python, "numpy.random": seed_numpy}
