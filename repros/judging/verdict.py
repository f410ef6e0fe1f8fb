"""From evidence to an outcome. Every command and every test gets its verdict here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from repros.harness.setups import Setup
from repros.harness.signatures import NoGradient, Notes, Overwritten, Raises, Signature, WrongValues
from repros.judging import compare
from repros.judging.evidence import Evidence, Raised
from repros.judging.tolerances import TOLERANCE, TOLERANCE_FP64
from repros.messages import IN_PLACE


@dataclass(frozen=True)
class References:
    plain: Evidence
    float64: Evidence | None = None
    predicted: Mapping[int, Evidence] = field(default_factory=dict)  # by the signature's position


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str
    traceback: str = ""


def is_raised_by(signature: Signature, raised: Raised, setup: Setup) -> bool:
    match signature:
        case Raises(type=name, text=text):
            return name in raised.types and text in raised.message
        case Overwritten() if "RuntimeError" in raised.types and IN_PLACE in raised.message:
            seen = Overwritten.parse(raised.message)
            return seen is not None and seen == replace(
                signature,
                shape=tuple(signature.shape),
                dtype=signature.dtype or setup.dtype,
                node=signature.node or seen.node,
            )
    return False


def _brief(problems: Sequence[str]) -> str:
    unique = list(dict.fromkeys(problems))
    return "; ".join(unique[:3]) + (f"; and {len(unique) - 3} more" if len(unique) > 3 else "")


def _judge_exception(signatures: Sequence[Signature], ranks: Sequence[Evidence], setup: Setup) -> Verdict:
    errors = [rank.raised for rank in ranks if rank.raised]
    for raised in errors:
        if not any(is_raised_by(signature, raised, setup) for signature in signatures):
            return Verdict("error", str(raised), raised.traceback)
    if len(errors) < len(ranks):
        return Verdict("error", f"only some ranks raised {errors[0]}", errors[0].traceback)
    return Verdict("reproduced", errors[0].message, errors[0].traceback)


def _shows_silently(
    signature: Signature, ranks: Sequence[Evidence], plain: Evidence, predicted: Evidence | None, limit: float
) -> bool:
    """Whether a run that differs from its reference does so in the way `signature` says."""
    match signature:
        case WrongValues() if predicted is not None:
            return not any(compare.defects(ranks)) and not compare.differences(ranks, predicted, limit)
        case NoGradient(parameters=names, warning=warning):
            due = [name for name, gradient in plain.gradients.items() if gradient is not None]
            return all(
                {name for name in due if rank.gradients.get(name) is None} == set(names)
                and (warning is None or any(warning in text for text in rank.warnings))
                for rank in ranks
            )
        case Notes(values=values):
            healthy = not any(compare.defects(ranks)) and not any(compare.wrong_gradients(ranks[0], plain, limit))
            return healthy and all(
                rank.notes.get((name, shard), ...) == value
                for shard, rank in enumerate(ranks)
                for name, value in values.items()
            )
    return False


def judge(
    signatures: Sequence[Signature], setup: Setup, ranks: Sequence[Evidence], references: References | None
) -> Verdict:
    """`reproduced` for one of `signatures`, `clean` for a sound step like the reference, else `error`."""
    if references is None or any(rank.raised for rank in ranks):
        return _judge_exception(signatures, ranks, setup)
    for reference in (references.plain, references.float64, *references.predicted.values()):
        if reference is not None and reference.raised:
            return Verdict("error", f"a reference raised {reference.raised}", reference.raised.traceback)

    tolerance = TOLERANCE[setup.dtype]
    problems = compare.differences(ranks, references.plain, tolerance)
    for position, signature in enumerate(signatures if problems else ()):
        if _shows_silently(signature, ranks, references.plain, references.predicted.get(position), tolerance):
            return Verdict("reproduced", f"no error, but {_brief(problems)}")
    problems = [*compare.defects(ranks), *problems]
    if not problems and references.float64 is not None:
        wide = compare.wrong_gradients(ranks[0], references.float64, TOLERANCE_FP64[setup.dtype])
        problems = [f"{problem} against float64" for problem in wide]
    if problems:
        return Verdict("error", _brief(problems))
    noted = "".join(
        f"; {name}={value!r}"
        for (name, shard), value in references.plain.notes.items()
        if shard == 0 and not hasattr(value, "shape")
    )
    return Verdict("clean", f"{len(ranks[0].gradients)} gradients match the reference{noted}")
