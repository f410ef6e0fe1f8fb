"""Run a user's script as Python would, with a watch that begins when the script imports torch.

Importing torch any earlier would defeat a script that sets OMP_NUM_THREADS, say, on its first lines.
Arguments: the spool folder, then SCRIPT or -m MODULE, then the script's own.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import importlib.util
import io
import os
import runpy
import sys
import types
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from repros import interpreters
from repros.errors import WrongCall
from repros.explainer import spool
from repros.explainer.findings import Explanation

_OURS = os.path.dirname(__file__)
_for_good = contextlib.ExitStack()  # never closed: exit handlers and threads may still train


class _AfterImport:
    """An import hook that calls `then` once, when torch has been imported."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._searching = then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then(module: types.ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:  # a shim named torch imports the real one in turn
                    sys.meta_path.remove(self)
                    self._then()

            spec.loader.exec_module = execute_then
        return spec


def _watch(folder: str, roots: list[str]) -> None:
    from repros.explainer import sites
    from repros.explainer.watch import watching

    sites.user_roots += roots
    write = spool.writer(Path(folder))
    with contextlib.suppress(WrongCall):  # a full folder must not fail the script's `import torch`
        write(Explanation())  # to show that something was watched
    _for_good.enter_context(watching(Explanation(write)))


class _Bootstrap:
    """Travels in a pickled process. Unpickling it makes this package importable in the new interpreter."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (interpreters.loader(), {})


def _run_watched(folder: str, roots: list[str], process: BaseProcess) -> None:
    del process.run
    if BaseProcess.start.__module__ != __name__:  # a forked child is being watched already
        _begin(folder, roots)
    process.run()


def _begin(folder: str, roots: list[str]) -> None:
    start = BaseProcess.start

    def start_watched(process: BaseProcess) -> None:
        if not str(getattr(vars(process).get("_target"), "__module__", "")).startswith("torch.utils.data"):
            vars(process).update(_repros=_Bootstrap(), run=partial(_run_watched, folder, roots, process))
        try:
            start(process)
        finally:
            vars(process).pop("run", None)

    BaseProcess.start = start_watched  # type: ignore[method-assign, assignment]
    if "torch" in sys.modules:
        _watch(folder, roots)
    else:
        sys.meta_path.insert(0, _AfterImport(partial(_watch, folder, roots)))


def startup(folder: Path) -> str:
    """Source code that watches the Python that runs it, and hands in the findings at `folder`."""
    return f"{interpreters.loader()}importlib.import_module({__name__!r})._begin({str(folder)!r}, [])"


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    if traceback is None:
        return None
    rest = _without_our_frames(traceback.tb_next)
    if traceback.tb_frame.f_code.co_filename.startswith(_OURS):
        return rest
    return types.TracebackType(rest, traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)


def _run_file(path: str, main: types.ModuleType) -> None:
    main.__file__ = os.path.abspath(path)
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
    with io.open_code(main.__file__) as file:
        code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))


def main() -> None:
    folder, *sys.argv = sys.argv[1:]
    module = sys.argv.pop(1) if sys.argv[0] == "-m" else None
    script = types.ModuleType("__main__")
    vars(script)["__builtins__"] = builtins
    sys.modules["__main__"] = script
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(sys.argv[0])))
    spec = importlib.util.find_spec(module.partition(".")[0]) if module else None
    # The package that was asked for is the user's code, even if it is installed.
    roots = [place + os.sep for place in spec.submodule_search_locations or ()] if spec else []
    _begin(folder, roots or ([spec.origin] if spec and spec.origin else []))
    try:
        if module:
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]  # what `python -m` itself calls
        else:
            _run_file(sys.argv[0], script)
    except Exception as error:
        with contextlib.suppress(RecursionError):
            error.__traceback__ = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
