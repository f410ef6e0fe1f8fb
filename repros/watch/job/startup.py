"""What every Python of a job does as it starts: wait for torch, and pass the watch on to its own children.

It imports neither torch nor this package, so a script can still set OMP_NUM_THREADS on its first lines, and a program
that has no use for torch runs as it would.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

VARIABLE = "REPROS_EXPLAIN"  # the collector's address, then the settings
_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
BOOT = os.path.join(_HERE, "boot")


def with_watch(variables: Mapping[Any, Any], setting: str) -> dict[str, str]:
    """`variables`, changed so that a Python that starts with them is watched."""
    changed = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
    path = changed.get("PYTHONPATH", "")
    others = [each for each in path.split(os.pathsep) if each != BOOT] if path else []
    return {VARIABLE: setting, **changed, "PYTHONPATH": os.pathsep.join([BOOT, *others])}


def _load(name: str, *path: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *path))
    module = importlib.util.module_from_spec(spec)
    if name == "repros":
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def passing_on(subprocess: Any, setting: str) -> Callable[..., Any]:
    """For `Popen._execute_child`. Launchers often give a child a PYTHONPATH of their own, or a new environment."""
    execute = original = subprocess.Popen._execute_child
    while hasattr(original, "__wrapped__"):
        original = original.__wrapped__
    at = original.__code__.co_varnames.index("env") - 3

    def execute_watched(process: Any, args: Any, executable: Any, *rest: Any) -> Any:
        words = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
        program = os.fsdecode(executable or (words[0] if words else ""))
        if program == sys.executable or os.path.basename(program).startswith("python"):
            rest = (*rest[:at], with_watch(os.environ if rest[at] is None else rest[at], setting), *rest[at + 1 :])
        return execute(process, args if isinstance(args, str | bytes | os.PathLike) else words, executable, *rest)

    vars(execute_watched)["__wrapped__"] = execute
    return execute_watched


def start() -> None:
    if not (setting := os.environ.get(VARIABLE)):
        return
    endings: list[Callable[[], None]] = []

    def join(_: object) -> None:
        if "repros" not in sys.modules:
            _load("repros", "__init__.py")
        endings.append(importlib.import_module("repros.watch.job.member").join(setting))

    atexit.register(lambda: [end() for end in endings])  # first, so that it runs after any handler that may still train
    after_import = _load("_repros_imports", "watch", "imports.py").AfterImport
    after_import("subprocess", lambda module: setattr(module.Popen, "_execute_child", passing_on(module, setting)))
    after_import("torch", join)
