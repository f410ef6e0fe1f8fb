"""What a run is told to record, and what it leaves in its folder."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from repros.base import files
from repros.base.errors import NoAnswer
from repros.base.places import Place
from repros.compare.sketches import Sketch

DEFAULT_STEPS = 20
SETUP = -1  # the step that ends where the first forward begins
RESULTS = "output", "loss", "gradient", "weights"
COMPILED = "compiled code"  # in place of a function's name
PLAN, STEPS, TENSORS = "plan", ".steps", ".tensors"  # a file's name, and two suffixes
_LARGEST = 1024 * files.MIB


@dataclass(frozen=True, slots=True)
class Slot:
    """Where the job keeps a parameter or a buffer."""

    model: str  # its class
    name: str
    shape: tuple[int, ...]
    is_parameter: bool
    step: int  # in which it was first seen


@dataclass(slots=True, eq=False)
class Entry:
    """One tensor. Its kind is one of `RESULTS`, or in a closer look says what made it:

    call        one of torch's functions, or compiled code
    node        a node in backward, or the sum that is left in `.grad`
    update      an optimizer
    collective  a collective
    read        something that was not seen, such as a loader's worker
    """

    kind: str
    name: str
    sketch: Sketch
    place: Place | None
    inputs: tuple[int, ...] = ()  # by their numbers
    slot: int | None = None
    change: Sketch | None = None  # of weights, in this step. Its size is an estimate
    arguments: tuple[str, ...] = ()  # those that are no tensors
    related: tuple[Place, ...] = ()  # each with its role
    is_in_forward: bool = False
    has_weights: bool = False  # among all that it was made from
    is_opaque: bool = False  # it was made by many operators, or from tensors that were computed again
    rounding: float = 0.0  # how far it was from the leader's, whose values it then took
    kept_at: int | None = None  # in the leader's file of tensors
    number: int = 0  # within its process
    step: int = 0


Key = tuple[str, object]


@dataclass(slots=True)
class Step:
    """It ends with the weights as the next forward finds them, so an average that is updated by hand belongs to it."""

    number: int
    entries: list[Entry] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)  # the new ones
    has_backward: bool = False
    is_whole: bool = True  # no call was left out, and a leader has kept every tensor
    ranks: int = 1
    is_seeded: bool = True  # by the job itself

    def results(self) -> dict[Key, list[Entry]]:
        found = defaultdict(list)
        for entry in self.entries:
            if entry.kind in RESULTS:
                found[key_of(entry.kind, entry.name, entry.slot, entry.sketch)].append(entry)
        return found


def key_of(kind: str, name: str, slot: int | None, sketch: Sketch) -> Key:
    """Results with one key are paired in their order."""
    return kind, (name, sketch.elements) if slot is None else slot


@dataclass(frozen=True)
class Look:
    """One process's part in a closer look."""

    steps: range
    leader: Path | None = None  # its files, less their suffix. With none, this process leads
    slots: dict[int, int] | None = None  # the leader's for each of its own, unless they are the same


@dataclass(frozen=True)
class Plan:
    looks: dict[str, Look] = field(default_factory=dict)  # by the process's name
    room: int = 0  # bytes for each leader's tensors
    nudge: float = 0.0


def steps_in(path: Path) -> Iterator[Step]:
    """Only our own processes write these files, in a private folder."""
    if path.stat().st_size > _LARGEST:
        raise NoAnswer(f"A recording is over the limit of {_LARGEST // files.MIB} MiB. Give fewer --steps.")
    with path.open("rb") as file:
        while file.peek(1):
            try:
                yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):  # a kill has cut it short
                return


def process_name(rank: int, turn: int) -> str:
    return f"{turn}-{rank}"


class Process:
    """The recording of one Python. A script may run several with the same rank, in turn."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path.with_suffix(""), path.stem
        self.turn, self.rank = map(int, path.stem.split("-"))
        self.steps = {step.number: step for step in steps_in(path)}
        self.entries = [entry for step in self.steps.values() for entry in step.entries]
        self.slots = [slot for step in self.steps.values() for slot in step.slots]
        self.count = sum(step.has_backward for step in self.steps.values())
        self.ranks = max((step.ranks for step in self.steps.values()), default=1)


def load(folder: Path) -> list[Process]:
    """Those that trained."""
    processes = (Process(path) for path in folder.glob(f"*{STEPS}"))
    return sorted((each for each in processes if each.count), key=lambda each: (each.turn, each.rank))
