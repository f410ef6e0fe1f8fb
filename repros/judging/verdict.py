"""From what the ranks handed in to an outcome. Every command and every test gets its verdict here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from repros.harness.setups import Setup
from repros.harness.signatures import Prediction, Signature
from repros.judging import compare, defects
from repros.judging.evidence import Evidence
from repros.judging.references import SOUND, Testimony, predictions
from repros.judging.tolerances import TOLERANCE, TOLERANCE_FP64


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str
    traceback: str = ""


def _brief(problems: Sequence[str]) -> str:
    unique = list(dict.fromkeys(problems))
    return "; ".join(unique[:3]) + (f"; and {len(unique) - 3} more" if len(unique) > 3 else "")


def _by_rank(problems: Iterable[Iterable[str]]) -> list[str]:
    """Each rank's problems as one list. One that rank 0 lacks says where it is."""
    first, *others = map(list, problems)
    return first + [f"{each} on rank {n}" for n, theirs in enumerate(others, 1) for each in theirs if each not in first]


def _judge_exception(ranks: Sequence[Testimony]) -> Verdict:
    for rank in ranks:
        if rank.evidence.raised and not rank.is_foreseen:
            return Verdict("error", str(rank.evidence.raised), rank.evidence.raised.traceback)
    errors = [rank.evidence.raised for rank in ranks if rank.evidence.raised]
    if len(errors) < len(ranks):
        return Verdict("error", f"only some ranks raised {errors[0]}", errors[0].traceback)
    return Verdict("reproduced", errors[0].message, errors[0].traceback)


@dataclass(frozen=True)
class _Comparison:
    """Every rank's step beside one predicted step."""

    ranks: Sequence[Testimony]
    position: int
    prediction: Prediction
    tolerance: float

    @property
    def together(self) -> Evidence:
        return self.ranks[0].together[self.position]

    def _apart(self, rank: Testimony) -> Evidence:
        reference = rank.apart.get(self.position)
        return self.together if reference is None or reference.raised else reference

    def _step(self, shard: int, seen: Evidence, reference: Evidence) -> Iterator[str]:
        yield from compare.wrong_gradients(seen, reference, self.tolerance)
        notes = {key: value for key, value in self.together.notes.items() if key[1] == shard}
        notes |= {(name, shard): value for name, value in self.prediction.notes.items()}
        yield from compare.wrong_notes(seen, notes, self.tolerance)
        yield from compare.wrong_updates(seen, reference, self.tolerance)

    def _buffers(self) -> list[str]:
        """A rank's statistics come from its own shard, or on every rank from all shards, as SyncBatchNorm's do."""
        apart = _by_rank(compare.wrong_buffers(r.evidence, self._apart(r), self.tolerance) for r in self.ranks)
        if apart and not any(any(compare.wrong_buffers(r.evidence, self.together, self.tolerance)) for r in self.ranks):
            return []
        return apart

    def differences(self, averaged: bool = True) -> list[str]:
        """Unless DDP `averaged` the gradients, each rank is compared with a run on its own shard."""
        steps = (
            self._step(shard, rank.evidence, self.together if averaged else self._apart(rank))
            for shard, rank in enumerate(self.ranks)
        )
        return [*_by_rank(steps), *self._buffers()]

    def surprises(self) -> list[str]:
        """All that keeps the run from being this silent failure, and right in everything else."""
        steps, warning = [rank.evidence for rank in self.ranks], self.prediction.warning
        problems = _by_rank(map(defects.non_finite, steps))
        if warning is not None and not all(any(warning in text for text in step.warnings) for step in steps):
            problems.append(f"there was no warning {warning!r}")
        sound, predicted = self.ranks[0].together[SOUND].gradients, self.together.gradients
        starved = {name for name, gradient in sound.items() if gradient is not None and predicted.get(name) is None}
        if never_due := set(self.prediction.without_gradient) - starved:
            problems.append(f"the reference has no gradient for {', '.join(sorted(never_due))} either")
        apart = list(defects.disagreements(steps))
        if not starved:
            return [*problems, *apart, *_by_rank(map(defects.idle, steps)), *self.differences()]
        # DDP waits for every gradient before it averages any, so the others may be left as each rank made them.
        return problems + self.differences(averaged=not apart)


def _what_matched(seen: Evidence, reference: Evidence) -> str:
    detail = f"{len(seen.gradients)} gradients match the reference"
    if not reference.updates:
        detail += ", which takes no step to compare the updates with"
    else:
        detail += ", as do the updates" + (" and the buffers" if seen.buffers else "")
    for (name, shard), value in reference.notes.items():
        if shard == 0 and not hasattr(value, "shape"):
            detail += f"; {name}={value!r}"
    return detail


def judge(signatures: Sequence[Signature], setup: Setup, ranks: Sequence[Testimony]) -> Verdict:
    """`reproduced` for one of `signatures`, `clean` for a sound step like the reference, else `error`."""
    steps = [rank.evidence for rank in ranks]
    if any(step.raised for step in steps):
        return _judge_exception(ranks)
    for reference in (*ranks[0].together.values(), ranks[0].float64):
        if reference is not None and reference.raised:
            return Verdict("error", f"a reference raised {reference.raised}", reference.raised.traceback)

    sound, *failures = (
        _Comparison(ranks, position, prediction, TOLERANCE[setup.dtype])
        for position, prediction in enumerate(predictions(signatures))
    )
    differences = sound.differences()
    unpredicted = min((failure.surprises() for failure in failures), key=len) if differences and failures else None
    if unpredicted == []:
        return Verdict("reproduced", f"no error, but {_brief(differences)}")
    # NaN is unequal even to itself, so that ranks disagree on it would be no news.
    problems = _by_rank(map(defects.non_finite, steps)) or list(defects.disagreements(steps))
    problems += [*_by_rank(map(defects.idle, steps)), *differences]
    if not problems and ranks[0].float64 is not None:
        wide = compare.wrong_gradients(steps[0], ranks[0].float64, TOLERANCE_FP64[setup.dtype])
        problems = [f"{problem} against float64" for problem in wide]
    if unpredicted:
        return Verdict("error", f"{_brief(problems)}. Nor is it the predicted failure: {_brief(unpredicted)}")
    if problems:
        return Verdict("error", _brief(problems))
    return Verdict("clean", _what_matched(steps[0], sound.together))
