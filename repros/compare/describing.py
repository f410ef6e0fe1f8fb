"""Put an origin into words: its phase, its lines, and what the two sides were given."""

from __future__ import annotations

from collections.abc import Sequence

from repros.base.places import Place
from repros.compare.alignment import Pair
from repros.compare.origin import Origin
from repros.compare.recording import COMPILED, RESULTS, Entry
from repros.compare.result import Difference

_PHASE_OF_KIND = {
    "output": "forward",
    "loss": "forward",
    "node": "backward",
    "gradient": "backward",
    "collective": "collective",
    "update": "update",
    "weights": "update",
}


def _phase(entry: Entry, origin: Origin, pair: Pair) -> str:
    result = pair.first
    if result.kind == "weights" and result.change is None:
        return "start"
    if entry.kind in _PHASE_OF_KIND:
        return _PHASE_OF_KIND[entry.kind]
    if entry.is_in_forward:
        return "forward"
    is_past_the_model = not any(each.is_in_forward or each.kind == "node" for each in origin.way)
    if is_past_the_model and (result.kind == "weights" or (result.kind == "gradient" and entry.has_weights)):
        return "update"
    return "forward" if entry.has_weights else "data"


def _is_compiled(entry: Entry) -> bool:
    return entry.name.endswith(COMPILED)


def _line(place: Place) -> tuple[object, ...]:
    return place["file"], place["line"], place.get("op"), place.get("module")


def _places(origin: Origin, pair: Pair, owner: str | None) -> list[Place]:
    sides = {"first": origin.first, "second": origin.second}
    if any(map(_is_compiled, origin.entries)):  # nothing in it can be set beside the other side's first call
        sides = {role: each for role, each in sides.items() if each and _is_compiled(each)}
    found = [{"role": role, **each.place} for role, each in sides.items() if each and each.place]
    if owner and any(map(_is_compiled, origin.entries)):
        found = [each | {"module": owner} for each in found]
    found += [place for each in (*origin.entries, *origin.way) for place in each.related]
    if pair.first.place and (not found or pair.first.kind == "loss"):
        found.append({"role": "loss" if found else "first", **pair.first.place})
    return list({_line(each): each for each in reversed(found)}.values())[::-1]


def _arguments(origin: Origin, labels: Sequence[str]) -> dict[str, str]:
    first, second = origin.first, origin.second
    if not (first and second):
        return {"cause": f"Only {labels[first is None]} does this."}
    if first.name != second.name or first.kind in RESULTS:
        return {}
    own = ", ".join(each for each in first.arguments if each not in second.arguments)
    others = ", ".join(each for each in second.arguments if each not in first.arguments)
    rows = {"arguments": f"{own or 'no more'} against {others or 'no more'}"} if own or others else {}
    if first.kind != "node" and str(first.sketch) != str(second.sketch):
        rows["results"] = f"{first.sketch} against {second.sketch}"
    return rows


def _owner(pairs: Sequence[Pair]) -> str | None:
    """The last module whose gradients differ: all before it may only have been handed the error."""
    slots = [each.slot for each in pairs if each.slot and each.slot.model and each.first.kind == "gradient"]
    return ".".join([slots[-1].model, *slots[-1].name.split(".")[:-1]]) if slots else None


def describe(origin: Origin, differing: Sequence[Pair], labels: Sequence[str], rounding: float) -> Difference:
    """`differing` are the results of one step and one rank, of which the first has led to `origin`."""
    pair, entries = differing[0], origin.entries
    entry = next(filter(_is_compiled, entries), entries[0])
    phase = _phase(entry, origin, pair)
    kinds = ["gradient", "weights"] if phase in ("backward", "collective", "update", "start") else []
    names = ([each.slot.name for each in differing if each.slot and each.first.kind == kind] for kind in kinds)
    places = _places(origin, pair, _owner(differing) if phase == "backward" else None)
    parameters, details = list(dict.fromkeys(next(filter(None, names), []))), _arguments(origin, labels)
    # A small change of the loss may be a large one of its gradient.
    error = own if (own := origin.error or 0) > rounding else pair.error
    return Difference(pair.step, pair.runs.first.rank, phase, error, rounding, parameters, places, details)
