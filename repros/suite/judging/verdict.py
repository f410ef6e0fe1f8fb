"""From the ranks' results to an outcome. Every command and every test gets its verdict here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from repros.base.rounding import TOLERANCE_FP64
from repros.harness.case import Fails
from repros.harness.setups import Setup
from repros.harness.signatures import Prediction
from repros.suite.judging import defects
from repros.suite.judging.comparison import Comparison, by_rank
from repros.suite.judging.differences import wrong_gradients
from repros.suite.judging.records import TrainingRecord, matching
from repros.suite.judging.references import REFERENCE, RankResult, predictions


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str
    traceback: str = ""


def _in_step(number: int | None, text: str) -> str:
    return text if number is None else f"in step {number}, {text}"


def _judge_exception(ranks: Sequence[RankResult]) -> Verdict:
    errors = [(rank, raised) for rank in ranks if (raised := rank.record.raised)]
    for rank, raised in errors:
        if not rank.is_expected_error:
            return Verdict("error", _in_step(rank.record.last_step, str(raised)), raised.traceback)
    rank, raised = errors[0]
    if len(errors) < len(ranks):
        return Verdict("error", _in_step(rank.record.last_step, f"only some ranks raised {raised}"), raised.traceback)
    return Verdict("reproduced", _in_step(rank.record.last_step, raised.message), raised.traceback)


@dataclass(frozen=True)
class _Training:
    """Every rank's steps, with none that raised."""

    ranks: Sequence[RankResult]
    setup: Setup

    @property
    def numbers(self) -> range:
        return range(len(self.ranks[0].record.steps))

    def summarize(self, problems: Sequence[str], number: int | None = None) -> str:
        unique = list(dict.fromkeys(problems))
        text = "; ".join(unique[:3]) + (f"; and {len(unique) - 3} more" if len(unique) > 3 else "")
        return _in_step(None if self.ranks[0].record.last_step is None else number, text)

    def idle(self) -> list[str]:
        return by_rank(defects.idle(rank.record.steps) for rank in self.ranks)

    def first_wrong(self) -> tuple[int | None, list[str], list[str]]:
        """The first wrong step, its defects, and its differences from the reference."""
        for number in self.numbers:
            step = Comparison(self.ranks, self.setup, number)
            found = step.defects(), step.differences()
            if any(found):
                return number, *found
        return None, [], []

    def _unmet(self, prediction: Prediction, first: Comparison) -> Iterator[str]:
        """What the prediction requires of the whole training, and did not happen."""
        if prediction.first_step not in (None, first.number):
            yield f"that starts in step {prediction.first_step}"
        warned = (" ".join(rank.record.warnings) for rank in self.ranks)
        if prediction.warning is not None and not all(prediction.warning in text for text in warned):
            yield f"there was no warning {prediction.warning!r}"
        correct = self.ranks[0].all_shards[REFERENCE].steps[first.number].gradients
        trained = [name for name, gradient in correct.items() if gradient is not None]
        if unmatched := {pattern for pattern in prediction.patterns if not matching([pattern], trained)}:
            yield f"the reference has no gradient for {', '.join(sorted(unmatched))} either"
        if not first.lost_gradients and not prediction.skipped:
            yield from self.idle()

    def deviations(self, position: int, prediction: Prediction, first_wrong: int) -> str:
        """How the training differs from this silent failure. Empty if it is that failure."""
        for number in self.numbers[: first_wrong + 1] if prediction.is_final else self.numbers:
            due = prediction if number >= (prediction.first_step or 0) else Prediction()
            step = Comparison(self.ranks, self.setup, number, position, due)
            problems = [*self._unmet(prediction, step)] if number == first_wrong else []
            if problems := problems + step.deviations():
                return self.summarize(problems, number)
        return ""

    def against_float64(self, wide: TrainingRecord) -> str:
        for number, (seen, right) in enumerate(zip(self.ranks[0].record.steps, wide.steps, strict=True)):
            if problems := list(wrong_gradients(seen, right, TOLERANCE_FP64[self.setup.dtype])):
                return self.summarize([f"{problem} against float64" for problem in problems], number)
        return ""


def _what_matched(seen: TrainingRecord, reference: TrainingRecord) -> str:
    last = seen.steps[-1]
    detail = f"{len(last.gradients)} gradients match the reference"
    if not any(step.updates for step in reference.steps):
        detail += ", which takes no step to compare the updates with"
    else:
        detail += ", as do the updates" + (" and the buffers" if last.buffers else "")
    if len(seen.steps) > 1:
        detail += f", in each of {len(seen.steps)} steps"
    for (name, shard), value in reference.steps[-1].notes.items():
        if shard == 0 and not hasattr(value, "shape"):
            detail += f"; {name}={value!r}"
    return detail


def _cannot_compare(ranks: Sequence[RankResult]) -> Verdict | None:
    references = [each for each in (*ranks[0].all_shards.values(), ranks[0].float64) if each]
    for reference in references:
        if reference.raised:
            return Verdict("error", f"a reference raised {reference.raised}", reference.raised.traceback)
    others = [(f"rank {number}", rank.record) for number, rank in enumerate(ranks)]
    taken = len(ranks[0].record.steps)
    for who, record in others + [("a reference", each) for each in references]:
        if len(record.steps) != taken:
            return Verdict("error", f"the number of steps is {taken} on rank 0, and {len(record.steps)} on {who}")
    return None


def judge(failures: Sequence[Fails], setup: Setup, ranks: Sequence[RankResult]) -> Verdict:
    """`reproduced` for one of `failures`, `clean` for correct steps like the reference's, else `error`."""
    if any(rank.record.raised for rank in ranks):
        return _judge_exception(ranks)
    if verdict := _cannot_compare(ranks):
        return verdict

    training = _Training(ranks, setup)
    number, found_defects, differences = training.first_wrong()
    silent, unpredicted = list(enumerate(predictions(failures, setup)))[REFERENCE + 1 :], []
    if number is not None and differences:
        unpredicted = [training.deviations(position, prediction, number) for position, prediction in silent]
    if "" in unpredicted:
        prediction = silent[unpredicted.index("")][1]
        shown = found_defects if prediction.unsynced or prediction.non_finite else differences
        return Verdict("reproduced", f"no error, but {training.summarize(shown, number)}")
    if problems := [*found_defects, *training.idle(), *differences]:
        mismatch = f". Nor is it the predicted failure: {min(unpredicted, key=len)}" if unpredicted else ""
        return Verdict("error", training.summarize(problems, number) + mismatch)
    if ranks[0].float64 and (wide := training.against_float64(ranks[0].float64)):
        return Verdict("error", wide)
    return Verdict("clean", _what_matched(ranks[0].record, ranks[0].all_shards[REFERENCE]))
