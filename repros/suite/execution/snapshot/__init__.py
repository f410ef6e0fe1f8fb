"""Put a process back as it was before a trial, or report what cannot be undone."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from repros.suite.execution.snapshot.settings import settings


def _namespaces() -> list[Any]:
    """Where a case would patch torch."""
    modules = torch, torch.autograd, torch.distributed, torch.nn.functional, torch.utils.checkpoint
    return [*modules, torch.Tensor, torch.nn.Module, torch.nn.parallel.DistributedDataParallel]


def _is_harmless(name: str, function: object) -> bool:
    """Whether a library adds this to Module on first use, without changing what torch does."""
    package = str(getattr(function, "__module__", ""))
    counts_modules = package.startswith("torch._dynamo")
    initializes_weights = package.startswith("transformers.") and name == "smart_apply"
    return counts_modules or initializes_weights


def _forget_imports_from(folders: set[str], known: set[str]) -> None:
    """Drop modules imported from beside a case file. The next case may have other files with those names."""
    for name in sys.modules.keys() - known:
        top = sys.modules.get(name.partition(".")[0])
        places = getattr(top, "__path__", None) or [getattr(top, "__file__", None) or ""]
        if top is None or any(os.path.dirname(place) in folders for place in places):
            del sys.modules[name]


class Snapshot:
    """The state of this process now."""

    def __init__(self, device: torch.device) -> None:
        self._values = []
        for setting in settings(device):
            with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # not in this release, or no flag
                self._values.append((setting, setting.get()))
        self._names = [(owner, dict(vars(owner))) for owner in _namespaces()]
        self._modules, self._path = set(sys.modules), set(sys.path)

    @property
    def is_outdated(self) -> bool:
        """Whether something has been imported since, and may have brought settings of its own."""
        return len(sys.modules) != len(self._modules)

    def restore(self) -> list[str]:
        """Returns the names of what could not be restored."""
        _forget_imports_from({os.path.abspath(each) for each in set(sys.path) - self._path}, self._modules)
        if hasattr(torch, "set_default_device"):
            torch.set_default_device(None)
        torch.clear_autocast_cache()
        if (compiler := sys.modules.get("torch._dynamo.convert_frame")) and compiler.input_codes.seen:
            torch._dynamo.reset()
        unrestored = []
        for setting, value in self._values:
            if setting.get() == value:
                continue
            if setting.put:
                setting.put(value)
            if setting.get() != value:
                unrestored.append(setting.name)
        return unrestored + list(self._patched())

    def _patched(self) -> Iterator[str]:
        """Patches are reported and not undone, because a library that patched torch on import relies on them."""
        for owner, before in self._names:
            now = vars(owner)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            # A class's new attribute may hide its base's. A module's is a submodule, or a lazy attribute.
            names = now.keys() | before.keys() if isinstance(owner, type) else before.keys()
            for name in names:
                old, new = before.get(name), now.get(name)
                if new is not old and (callable(old) or callable(new)) and not _is_harmless(name, new):
                    yield f"{owner.__name__}.{name}"
