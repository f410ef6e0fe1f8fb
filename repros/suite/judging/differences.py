"""How one rank's step differs from a reference's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from repros.suite.judging.measures import distance, floor_among, is_close, last_place, same, size
from repros.suite.judging.records import Step, Update


# Relative to the tensor's own norm, whatever floor it was judged with: a flipped sign is 200% off.
def _how_wrong(seen: Tensor, right: Tensor) -> str:
    if seen.shape != right.shape:
        return f"has the shape {list(seen.shape)}, not {list(right.shape)}"
    if not math.isfinite(gap := distance(seen, right)):
        return "is not finite" if not seen.isfinite().all() else "is not finite in the reference"
    return f"is {gap / whole:.2%} off" if (whole := size(right)) else "is not zero, unlike the reference"


def _unequal_gradients(seen: Step, reference: Step) -> tuple[list[tuple[str, Tensor, Tensor]], float]:
    """The gradients that are not bitwise equal, and the least norm to measure their errors against."""
    unequal = [
        (name, gradient, right)
        for name, right in reference.gradients.items()
        if right is not None and (gradient := seen.gradients.get(name)) is not None and not same(gradient, right)
    ]
    return unequal, floor_among(reference.gradients.values()) if unequal else 0.0


def wrong_gradients(seen: Step, reference: Step, tolerance: float) -> Iterator[str]:
    if unmatched := seen.gradients.keys() ^ reference.gradients.keys():
        yield f"only one of the run and its reference trains {', '.join(sorted(unmatched))}"
        return
    for name, right in reference.gradients.items():  # first, because under DDP a missing gradient spoils the others
        if (seen.gradients[name] is None) != (right is None):
            yield f"{name} has {'a' if right is None else 'no'} gradient, unlike the reference"
    unequal, floor = _unequal_gradients(seen, reference)
    for name, gradient, right in unequal:
        what = f"the gradient of {name}"
        yield from wrong_values({what: gradient}, {what: right}, tolerance, floor)


def _limits(seen: Step, reference: Step, tolerance: float) -> dict[str, float]:
    """The tolerance for each update and state whose gradient was itself allowed a larger relative error."""
    unequal, floor = _unequal_gradients(seen, reference)
    return {name: tolerance * floor / own for name, _, right in unequal if 0 < (own := size(right)) < floor}


def _wrong_update(ours: Update | None, right: Update | None, limit: float) -> str | None:
    if ours and right and same(ours.before, right.before) and same(ours.after, right.after):
        return None
    moved = [update for update in (ours, right) if update]
    change, wanted = (update.change if update else torch.zeros_like(moved[0].change) for update in (ours, right))
    if change.shape == wanted.shape:
        rounding = torch.stack([last_place(value) for each in moved for value in (each.before, each.after)]).amax(0)
        was_skipped = ours is None and wanted.count_nonzero() > 1  # rounding would not hold back every element
        if distance(change, wanted, 0.0 if was_skipped else rounding) <= limit * size(wanted):
            return None
    return _how_wrong(change, wanted)


def wrong_updates(seen: Step, reference: Step, tolerance: float) -> Iterator[str]:
    """Each parameter's update, and the optimizer's state for it."""
    limits = _limits(seen, reference, tolerance)
    for name in reference.updates | seen.updates:
        if how := _wrong_update(seen.updates.get(name), reference.updates.get(name), limits.get(name, tolerance)):
            yield f"the update of {name} {how}"
    for name, wanted in reference.states.items():
        state = seen.states.get(name, wanted)  # an update by hand has no state to compare
        for key in wanted | state:
            if key not in state or key not in wanted:
                yield f"the optimizer has {'a' if key in state else 'no'} {key} for {name}, unlike the reference"
            elif not is_close(state[key], wanted[key], limits.get(name, tolerance)):
                yield f"the optimizer's {key} for {name} {_how_wrong(state[key], wanted[key])}"


def wrong_buffers(seen: Step, reference: Step, tolerance: float) -> Iterator[str]:
    if unmatched := (seen.buffers.keys() ^ reference.buffers.keys()) - seen.broadcast_buffers:
        yield f"only one of the run and its reference has the buffer {', '.join(sorted(unmatched))}"
        return
    changed = (buffer for name, buffer in reference.buffers.items() if name in reference.changed_buffers)
    floor = floor_among(buffer for buffer in changed if buffer.is_floating_point())
    for name, right in reference.buffers.items():
        limit = tolerance if right.is_floating_point() or right.is_complex() else 0.0
        if name not in seen.broadcast_buffers and not is_close(seen.buffers[name], right, limit, floor):
            yield f"the buffer {name} {_how_wrong(seen.buffers[name], right)}"


def wrong_values(
    seen: Mapping[str, object], wanted: Mapping[str, object], tolerance: float, floor: float = 0.0
) -> Iterator[str]:
    """The keys are the words for the message."""
    for what, right in wanted.items():
        value = seen.get(what)
        if what not in seen:
            yield f"{what} is missing"
        elif isinstance(value, Tensor) and isinstance(right, Tensor):
            if not is_close(value, right, tolerance, floor):
                yield f"{what} {_how_wrong(value, right)}"
        elif isinstance(value, Tensor) and right is None:
            yield f"{what} is there, unlike in the reference"
        elif isinstance(value, Tensor) or isinstance(right, Tensor) or value != right:
            yield f"{what} is {value!r}, not {right!r}"


def wrong_notes(seen: Step, wanted: dict[tuple[str, int], object], tolerance: float) -> Iterator[str]:
    for key, right in wanted.items():
        if key in seen.notes:
            yield from wrong_values({key[0]: seen.notes[key]}, {key[0]: right}, tolerance)
        else:
            yield f"{key[0]} was never noted"
