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

# Its value is the setting: the collector's address, whether the job has a limit, and the task.
VARIABLE = "REPROS_EXPLAIN"
SEEDS = "REPROS_SEEDS"  # if it is set, every random generator starts from a known state
_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
BOOT = os.path.join(_HERE, "boot")
# For an environment of ours to run as it starts. PYTHONPATH alone will not do, as a command may set that itself.
ADD_BOOT = f"import sys; sys.path.insert(0, {BOOT!r})"
_ENV = 4  # the place of `env` among the arguments of `Popen._execute_child` that follow `executable`


def with_watch(variables: Mapping[Any, Any], setting: str) -> dict[str, str]:
    """`variables`, changed so that a Python that starts with them is watched."""
    changed = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
    path = changed.get("PYTHONPATH", "")
    others = [each for each in path.split(os.pathsep) if each != BOOT] if path else []
    return {VARIABLE: setting, **changed, "PYTHONPATH": os.pathsep.join([BOOT, *others])}


def watching_children(execute: Callable[..., Any], setting: str) -> Callable[..., Any]:
    """Wrap `Popen._execute_child`. Launchers often give a child a PYTHONPATH of their own, or a new environment."""
    import contextlib
    import functools

    @functools.wraps(execute)
    def execute_watched(process: Any, args: Any, executable: Any, *rest: Any, **keywords: Any) -> Any:
        is_one_word = isinstance(args, str | bytes | os.PathLike)
        args = args if is_one_word else list(args)  # it may be an iterator
        with contextlib.suppress(Exception):  # wrong arguments are for Popen to refuse
            program = os.fsdecode(executable or (args if is_one_word else args[0]))
            if program == sys.executable or os.path.basename(program).startswith("python"):
                variables = with_watch(os.environ if rest[_ENV] is None else rest[_ENV], setting)
                rest = (*rest[:_ENV], variables, *rest[_ENV + 1 :])
        return execute(process, args, executable, *rest, **keywords)

    return execute_watched


def _load(name: str, *path: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *path))
    module = importlib.util.module_from_spec(spec)
    if name == "repros":
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _guarded(setting: str, action: Callable[[Any], object]) -> Callable[[Any], None]:
    """These run inside the job's own imports, which must not fail."""

    def call(argument: Any) -> None:
        try:
            action(argument)
        except Exception as error:
            try:
                link = _load("_repros_link", "watch", "job", "link.py")
                connection = link.Link(setting.partition(" ")[0])
                connection.send(link.broken(f"{sys.executable} was not watched", error))
                connection.close()
            except Exception:  # the collector still notices a Python that has torch and never connected
                pass

    return call


def start() -> None:
    if not (setting := os.environ.get(VARIABLE)):
        return
    if setting.split()[1] == "limited" and "multiprocessing.resource_tracker" in sys.orig_argv[-1]:
        import warnings

        warnings.filterwarnings("ignore", "resource_tracker")  # it frees what we kill, which is no leak of the job's
    entered: list[Any] = []

    def patch_popen(subprocess: Any) -> None:
        subprocess.Popen._execute_child = watching_children(subprocess.Popen._execute_child, setting)

    def enter(_: object) -> None:
        if "repros" not in sys.modules:
            _load("repros", "__init__.py")
        entered.append(importlib.import_module("repros.watch.job.process").enter(setting))

    def end() -> None:
        for process in entered:
            process.end()
            process.unpatch()

    def wait_for_imports(_: object) -> None:
        after_import = _load("_repros_imports", "watch", "imports.py").AfterImport
        after_import("subprocess", _guarded(setting, patch_popen))
        after_import("torch", _guarded(setting, enter))
        if SEEDS in os.environ:
            for name, seed in _load("_repros_seeding", "watch", "job", "seeding.py").seeders().items():
                after_import(name, _guarded(setting, seed))

    atexit.register(end)  # first, so that it runs after any handler that may still train
    _guarded(setting, wait_for_imports)(None)
