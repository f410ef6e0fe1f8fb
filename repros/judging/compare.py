"""How one rank's step differs from a reference's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from repros.judging.evidence import Evidence, Update
from repros.judging.measures import distance, doubt_between, norm
from repros.judging.tolerances import FLOOR


def _size(tensor: Tensor) -> float:
    size = norm(tensor)
    return size if math.isfinite(size) else norm(tensor[tensor.isfinite()])


def _floor(tensors: Iterable[Tensor | None]) -> float:
    return FLOOR * math.hypot(*(_size(tensor) for tensor in tensors if tensor is not None))


def _how_wrong(seen: Tensor, right: Tensor) -> str:
    """By the tensor's own norm, whatever it was judged against: a flipped sign is 200% off."""
    if seen.shape != right.shape:
        return f"has the shape {list(seen.shape)}, not {list(right.shape)}"
    if not math.isfinite(gap := distance(seen, right)):
        return "is not finite" if not seen.isfinite().all() else "is not finite in the reference"
    return f"is {gap / size:.2%} off" if (size := _size(right)) else "is not zero, unlike the reference"


def _is_close(seen: Tensor, right: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    gap = distance(seen, right)
    return gap == 0 or gap <= tolerance * max(_size(right), floor)  # false for NaN


def wrong_gradients(seen: Evidence, reference: Evidence, tolerance: float) -> Iterator[str]:
    if odd := seen.gradients.keys() ^ reference.gradients.keys():
        yield f"only one of the run and its reference trains {', '.join(sorted(odd))}"
        return
    pairs = [(name, seen.gradients[name], right) for name, right in reference.gradients.items()]
    for name, gradient, right in pairs:  # first, because under DDP a missing gradient spoils the others
        if (gradient is None) != (right is None):
            yield f"{name} has {'no' if gradient is None else 'a'} gradient, unlike the reference"
    floor = _floor(reference.gradients.values())
    for name, gradient, right in pairs:
        if gradient is not None and right is not None and not _is_close(gradient, right, tolerance, floor):
            yield f"the gradient of {name} {_how_wrong(gradient, right)}"


class _Consequences:
    """Judges what an optimizer made of a gradient: no more strictly than that gradient is known."""

    def __init__(self, seen: Evidence, reference: Evidence, tolerance: float) -> None:
        self._seen, self._right, self._tolerance = seen.gradients, reference.gradients, tolerance
        self._floor = _floor(reference.gradients.values())

    def agree(self, name: str, seen: Tensor, right: Tensor, rounding: float = 0.0) -> bool:
        if distance(seen, right) == 0:
            return True
        gradient, right_gradient = self._seen.get(name), self._right.get(name)
        limit, doubt = self._tolerance, None
        if gradient is not None and right_gradient is not None and gradient.shape == right_gradient.shape:
            doubt = doubt_between(gradient, right_gradient)
            if doubt.any() and 0 < (size := norm(right_gradient)) < self._floor:
                limit *= self._floor / size  # the relative error that this gradient is allowed
        return distance(seen, right, doubt) <= limit * _size(right) + rounding


def _still(moved: Update) -> Update:
    return Update(torch.zeros_like(moved.change), 0.0)


def wrong_updates(seen: Evidence, reference: Evidence, tolerance: float) -> Iterator[str]:
    """Each parameter's update, and the optimizer's state for it."""
    if not reference.updates:
        return  # it takes no step, and the verdict says so
    consequences = _Consequences(seen, reference, tolerance)
    for name, either in (reference.updates | seen.updates).items():
        ours, right = seen.updates.get(name) or _still(either), reference.updates.get(name) or _still(either)
        if not consequences.agree(name, ours.change, right.change, max(ours.rounding, right.rounding)):
            yield f"the update of {name} {_how_wrong(ours.change, right.change)}"
    for name, wanted in reference.states.items():
        state = seen.states.get(name, wanted)  # an update by hand has no state to compare
        for key in wanted | state:
            if key not in state or key not in wanted:
                yield f"the optimizer has {'a' if key in state else 'no'} {key} for {name}, unlike the reference"
            elif not consequences.agree(name, state[key], wanted[key]):
                yield f"the optimizer's {key} for {name} {_how_wrong(state[key], wanted[key])}"


def wrong_buffers(seen: Evidence, reference: Evidence, tolerance: float) -> Iterator[str]:
    if odd := (seen.buffers.keys() ^ reference.buffers.keys()) - seen.borrowed_buffers:
        yield f"only one of the run and its reference has the buffer {', '.join(sorted(odd))}"
        return
    changed = (reference.buffers[name] for name in reference.changed_buffers)
    floor = _floor(buffer for buffer in changed if buffer.is_floating_point())
    for name, right in reference.buffers.items():
        limit = tolerance if right.is_floating_point() or right.is_complex() else 0.0
        if name not in seen.borrowed_buffers and not _is_close(seen.buffers[name], right, limit, floor):
            yield f"the buffer {name} {_how_wrong(seen.buffers[name], right)}"


def wrong_notes(seen: Evidence, wanted: dict[tuple[str, int], object], tolerance: float) -> Iterator[str]:
    for key, right in wanted.items():
        name, value = key[0], seen.notes.get(key)
        if key not in seen.notes:
            yield f"{name} was never noted"
        elif isinstance(value, Tensor) and isinstance(right, Tensor):
            if not _is_close(value, right, tolerance):
                yield f"{name} {_how_wrong(value, right)}"
        elif isinstance(value, Tensor) or isinstance(right, Tensor) or value != right:
            yield f"{name} is {value!r}, not {right!r}"
