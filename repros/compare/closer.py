"""Take a closer look at some steps, and judge each of them by its own inputs."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Sequence

from repros.base import files
from repros.base.rounding import FLOOR
from repros.compare import sides, sketches
from repros.compare.alignment import Alignment, Pair
from repros.compare.describing import describe
from repros.compare.origin import Origin, origin_of
from repros.compare.recording import SETUP, Entry, Look, Plan, Process
from repros.compare.result import PHASES, Difference
from repros.compare.sides import Side
from repros.compare.sketches import EPSILON

MOST_ROOM = 20_000 * files.MIB
# No rounding makes one operator's result so wrong from the same inputs, nor any result in float32 as wrong as `GROSS`.
CERTAIN, GROSS = 0.05, 0.25
_FLOAT32_NUDGE = 4e-6  # many times its rounding, so that it moves over a ReLU's bend whatever rounding has moved
_DIRECTIONS = -1, 1
_MARGIN = 3  # times a nudge's effect


def _is_certain(pair: Pair, origin: Origin) -> bool:
    if pair.is_within(CERTAIN, with_floor=True):
        return False
    if not pair.runs.is_half and not pair.is_within(GROSS, with_floor=True):
        return True
    is_update = all(each.kind == "update" for each in origin.entries)
    return is_update or (not any(each.is_opaque for each in origin.entries) and (origin.error or 0) >= CERTAIN)


def _may_have_tipped(pair: Pair) -> bool:
    """Only where the follower could not take the leader's values on the way."""
    return pair.first.kind == "gradient" and any(each.is_opaque for each in origin_of(pair).entries)


def _key(pair: Pair) -> object:
    first = pair.first
    return pair.runs.first.name, first.kind, first.name, first.slot, first.sketch.elements


class CloserLook:
    """It runs from the step ahead of `start`, whose end loads the data, through the step of `end`."""

    def __init__(self, first: Side, second: Side, recorded: Alignment, start: Pair, end: int, is_one_job: bool) -> None:
        self._first, self._labels, self._steps = first, [first.label, second.label], min(end + 1, first.steps)
        self._windows = {
            each.first.name: range(max(start.step - each.earlier - 1, SETUP), end - each.earlier + 1)
            for each in recorded.twins
        }
        room = min(shutil.disk_usage(first.folder).free // 2, MOST_ROOM) // len(recorded.twins)
        looks = {name: Look(steps) for name, steps in self._windows.items()}
        self.leader = first.run("looking closer", Plan(looks, room), self._steps)
        self._paths = {each.name: each.path for each in self.leader}
        looks = {
            each.second.name: Look(self._windows[name], self._paths[name], each.slots)
            for each in recorded.twins
            if (name := each.first.name) in self._paths
        }
        self.aligned = Alignment(self.leader, second.run("looking closer", Plan(looks), self._steps))
        self._is_one_job, self._nudges = is_one_job, list(_DIRECTIONS)
        self._nudged: dict[object, float] = defaultdict(float)  # the largest error of each result in any step
        self.rounding = 0.0  # the largest error so far that was put down to it
        self.began: Difference | None = None
        self.tipped: Pair | None = None  # the worst result that only a nudge could explain
        self.ran_out_at: int | None = None  # the first step whose tensors did not fit on the disk

    def close(self) -> None:
        sides.discard(self.leader)

    @property
    def has_nudged(self) -> bool:
        """What that has measured is rounding only if the first side repeats itself."""
        return len(self._nudges) < len(_DIRECTIONS)

    def _nudge(self) -> None:
        """Once in each direction, so that whatever lies at a bend gets to its other side."""
        precision = self.aligned.twins[0].precision
        size = self._nudges.pop() * (_FLOAT32_NUDGE if precision == "float32" else EPSILON[precision] / 2)
        looks = {name: Look(self._windows[name], path) for name, path in self._paths.items() if name in self._windows}
        nudged = self._first.run("measuring rounding", Plan(looks, nudge=size), self._steps)
        for pairs in Alignment(self.leader, nudged).by_step():
            for pair in filter(self._is_in_view, pairs):
                self._nudged[_key(pair)] = max(self._nudged[_key(pair)], pair.error)

    def _is_in_view(self, pair: Pair) -> bool:
        return pair.first.step in self._windows.get(pair.runs.first.name, ())

    def _unexplained(self, pairs: Sequence[Pair]) -> list[Pair]:
        while True:
            left = [each for each in pairs if not each.is_within(_MARGIN * self._nudged[_key(each)])]
            if not (left and self._nudges):
                return left
            self._nudge()

    def _difference_in(self, pairs: Sequence[Pair]) -> Difference | None:
        """Among one rank's results."""
        doubtful = [each for each in pairs if not each.is_rounding]
        large = [each for each in doubtful if not each.is_within(CERTAIN, with_floor=True)]
        sizable = [each for each in doubtful if not each.is_within(each.tolerance, with_floor=True)]
        if self._is_one_job and sizable and not _may_have_tipped(sizable[0]):
            doubtful = sizable  # a nudged run would stray as far, and pass that off as rounding
        elif large and _is_certain(large[0], origin_of(large[0])):
            # A small error that came first may be the cause, unless it is that of a gradient that should be zero.
            doubtful = [each for each in doubtful if each in large or not each.is_within(CERTAIN / 50, with_floor=True)]
        else:
            doubtful = self._unexplained(doubtful)
        if not doubtful:
            return None
        rounding = max(self.rounding, self._nudged[_key(doubtful[0])])
        return describe(origin_of(doubtful[0]), doubtful, self._labels, rounding)

    def _note_rounding(self, pairs: Sequence[Pair]) -> None:
        """Of one rank's step."""
        twins, step = pairs[0].runs, pairs[0].first.step
        beyond = [each for each in pairs if not each.is_rounding]
        errors: dict[Entry, float] = {each: each.rounding for each in twins.second.steps[step].entries if each.rounding}
        errors |= {each.second: _rounding_of(each) for each in pairs if not each.is_same and each.is_rounding}
        self.tipped = max([*filter(None, [self.tipped]), *beyond], key=_rounding_of, default=None)
        self.rounding = max([self.rounding, *errors.values()])
        if errors and not self.began:
            entry = min(errors, key=lambda each: each.number)
            pair = next((each for each in pairs if each.second.number >= entry.number), pairs[-1])
            sources = [twins.second.entries[each] for each in entry.inputs] if entry is pair.second else []
            origin = Origin(source := sources[0] if sources else entry, source)
            self.began = describe(origin, [pair], self._labels, errors[entry])
            self.began.error, self.began.parameters = errors[entry], []

    def difference(self) -> Difference | None:
        for pairs in self.aligned.by_step():
            by_rank: dict[Process, list[Pair]] = defaultdict(list)
            for pair in filter(self._is_in_view, pairs):
                by_rank[pair.runs.first].append(pair)
            if not all(own[0].runs.is_whole(own[0].first.step) for own in by_rank.values()):
                self.ran_out_at = pairs[0].step
                # An update has gradients of its own then.
                by_rank = {rank: [each for each in own if not each.first.change] for rank, own in by_rank.items()}
            found = [difference for own in by_rank.values() if (difference := self._difference_in(own))]
            if found or self.ran_out_at is not None:
                return min(found, key=lambda each: list(PHASES).index(each.phase), default=None)
            for own in by_rank.values():
                self._note_rounding(own)
        return None


def _rounding_of(pair: Pair) -> float:
    """Against all the weights of a tensor, or all gradients: a tiny update or gradient may be nothing else."""
    one, other = pair.first.sketch, pair.second.sketch
    return sketches.gap(one, other) / (max(one.size, other.size, pair.floor / FLOOR) or 1)
