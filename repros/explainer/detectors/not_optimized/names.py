"""Names for parameters. A job that keeps thousands of models must not take quadratic time for them."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from torch import nn

from repros.watch.api import Ref, Site, module_mark, named_parameters, parameters_in, reference_to

_MOST_FULL_SEARCHES = 64


class Name(NamedTuple):
    text: str
    module: Ref[nn.Module]
    added: Site | None
    order: int  # in the model

    def still_holds(self, key: int) -> bool:
        return (module := self.module()) is not None and any(id(each) == key for _, each in parameters_in(module))

    @property
    def is_training(self) -> bool:
        return (module := self.module()) is not None and module.training


class Names:
    def __init__(self) -> None:
        self._found: dict[int, Name] = {}  # by the last search: there may be an optimizer for each parameter
        self._searched, self._full_searches = -1, 0

    def forget(self) -> None:
        self._found = {}

    def _search(self, since: int) -> None:
        self._searched, found = module_mark(), enumerate(named_parameters(since).items())
        self._found = {key: Name(each.name, reference_to(each.module), each.added, at) for at, (key, each) in found}

    def of(self, ids: Set[int], may_be_in_an_older_model: bool = False) -> dict[int, Name]:
        """Those that are in a module."""
        may_search_all = self._full_searches < _MOST_FULL_SEARCHES
        if not ids <= self._found.keys() and not (may_be_in_an_older_model and may_search_all):
            self._search(self._searched)
        if not ids <= self._found.keys() and may_search_all:
            self._full_searches += 1
            self._search(-1)
        return {key: self._found[key] for key in ids if key in self._found}
