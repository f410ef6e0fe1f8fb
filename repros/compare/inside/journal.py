"""Write this process's entries to its file, step by step."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from pathlib import Path

import torch
from torch import Tensor

from repros.base.places import Place
from repros.compare.inside.leading import Follower, Leader
from repros.compare.recording import SETUP, STEPS, Entry, Plan, Step, process_name
from repros.watch.api import Site, Watch, is_in_a_worker, place

_MOST_CALLS = 50_000  # entries in a step


def _rank_and_ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0, 1


class Journal:
    def __init__(self, watch: Watch, folder: Path, plan: Plan) -> None:
        self._watch, self._folder, self._plan = watch, folder, plan
        self.step, self._count = Step(SETUP), 0
        self._earlier: list[Step] = []  # what a fork has to write again, under its own name
        self._places: dict[Site | None, Place | None] = {}
        self._pid, self._path, self._close = 0, folder, range(SETUP, SETUP + bool(plan.looks))
        self._partner: Leader | Follower | None = None

    @property
    def can_record(self) -> bool:
        return not is_in_a_worker() and self._watch.can_use_tensors()

    @property
    def is_close(self) -> bool:
        """Whether calls are recorded now."""
        if self.step.number not in self._close:
            return False
        has_room = len(self.step.entries) < _MOST_CALLS
        self.step.is_whole &= has_room or self.step.number == SETUP
        return has_room and self.can_record

    def place(self, site: Site | None, op: str | None = None) -> Place | None:
        if site not in self._places:
            self._places[site] = place(site)
        found = self._places[site]
        return found | {"op": op} if found and op else found

    def here(self, op: str | None = None) -> Place | None:
        return self.place(self._watch.here(), op)

    def claim_a_name(self) -> None:
        """As late as can be, so that the process has its rank."""
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        for turn in itertools.count():
            self._path = self._folder / process_name(_rank_and_ranks()[0], turn)
            with contextlib.suppress(FileExistsError), self._path.with_suffix(STEPS).open("xb") as file:
                file.writelines(pickle.dumps(step, 4) for step in self._earlier)
                break
        look = self._plan.looks.get(self._path.name)
        self._close, self._partner = look.steps if look else range(0), None
        if look and look.leader:
            self._partner = Follower(look.leader, look, self._plan.nudge)
        elif look:
            self._partner = Leader(self._path, self._plan.room)

    def add(self, entry: Entry, tensor: Tensor | None = None) -> Entry:
        """A leader keeps `tensor`, and a follower may change it."""
        entry.number, entry.step, self._count = self._count, self.step.number, self._count + 1
        self.step.entries.append(entry)
        if tensor is not None and self._partner and self.step.number in self._close:
            self._partner.meet(entry, tensor, self.step)
        return entry

    @property
    def follows(self) -> bool:
        return isinstance(self._partner, Follower) and self.step.number in self._close

    def end_step(self) -> None:
        self.claim_a_name()
        self.step.ranks = _rank_and_ranks()[1]
        with self._path.with_suffix(STEPS).open("ab") as file:
            file.write(pickle.dumps(self.step, 4))
        self._earlier += [self.step] if self.step.number == SETUP else []
        self.step = Step(self.step.number + 1)
