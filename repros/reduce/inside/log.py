"""The job's latest statements."""

from __future__ import annotations

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from repros.reduce.inside import spelling
from repros.reduce.inside.regions import Regions
from repros.reduce.inside.tensors import Tensors, Unwritable
from repros.reduce.program import CALLS, Raised, Statement
from repros.watch.api import Site, Watch, in_backward, is_in_a_worker

_MOST_STATEMENTS = 30_000


class Log:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._numbers = watch, itertools.count()
        self.tensors, self.regions = Tensors(), Regions(watch, lambda *call: self.add(Statement(0, "with", *call)))
        self.entries: OrderedDict[int, tuple[Statement, Site | None]] = OrderedDict()
        self._hidden_by: object = None
        self.optimizer = ""  # the class of the one that is taking its step

    @property
    def is_on(self) -> bool:
        is_busy = self._hidden_by is not None or in_backward() or is_in_a_worker()
        return not is_busy and self._watch.can_use_tensors()

    def hide(self, call: object) -> None:
        """For a call that stands for all those inside it."""
        self._hidden_by = call

    def reveal(self, call: object) -> None:
        if self._hidden_by is call:
            self._hidden_by = None

    def add(self, draft: Statement, site: Site | None = None) -> int:
        """It gets its number and its regions here."""
        if draft.form != "with":
            self.regions.follow()
        if self.optimizer and draft.form in CALLS:
            draft = replace(draft, place={"module": f"{self.optimizer}.step"})
        number = next(self._numbers)
        self.entries[number] = replace(draft, number=number, within=self.regions.openers), site or self._watch.here()
        if len(self.entries) > _MOST_STATEMENTS:
            self.entries.popitem(last=False)
        return number

    def blame(self, number: int | None, error: BaseException | None) -> None:
        if error is not None and number is not None and (entry := self.entries.get(number)):
            self.entries[number] = replace(entry[0], raised=Raised(type(error).__name__, str(error))), entry[1]

    def plain(self, value: Any) -> Any:
        return spelling.plain(value, self.tensors.of)

    def options(self, function: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """One that a script cannot give, such as a generator or a process group, is left at its default."""
        found = {}
        for name, value in spelling.chosen(function, kwargs).items() if kwargs else ():
            with contextlib.suppress(Unwritable):
                found[name] = self.plain(value)
        return found
