"""Where in the user's code something happened. This runs for every saved tensor, so it does little."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_USER, _LIBRARY, _MACHINERY, _GENERATED, _COMPILER = range(5)
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INDUCTOR = _TORCH + "_inductor" + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_COMPILERS_OWN = ("torch._inductor", "torch._functorch._aot", "torch._functorch.aot_autograd")
_MODULE_SEARCH_DEPTH = 8  # frames above the user's line, for helpers that `forward` calls

modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()  # seen built or called
_called: dict[int, weakref.ref[torch.nn.Module]] = {}
_additions: dict[int, dict[str, Site | None]] = {}  # by the module's id
_kinds: dict[str, int] = {}
_MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__


class Site(NamedTuple):
    """`file` is empty inside compiled code, whose lines cannot be known."""

    file: str
    line: int
    module: weakref.ref[torch.nn.Module] | None = None
    inside: tuple[str, int] | None = None  # the line of an installed library that the user's line led to


def _user_roots() -> tuple[str, ...]:
    """The user's code, even if it is installed: our cases, and the package that `python -m` was asked for."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    top = spec.name.partition(".")[0] if spec else None
    roots = [_PACKAGE + "cases" + os.sep]
    if spec and top not in ("torch", "repros", *sys.stdlib_module_names):
        roots += [folder + os.sep for folder in getattr(sys.modules.get(top or ""), "__path__", ())] or [spec.origin]
    return tuple(filter(None, roots))


def _classify(code: CodeType, module_name: str) -> int:
    path = code.co_filename
    if path.startswith(_user_roots()):
        return _USER
    if path.startswith("<eval_with_key>") or module_name.startswith(_COMPILERS_OWN):
        return _GENERATED
    if module_name == "torch._dynamo.eval_frame":
        return _COMPILER
    if path.startswith((_TORCH, _PACKAGE, "<frozen")) or module_name.startswith("triton."):
        return _MACHINERY
    if f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path:
        return _LIBRARY
    return _MACHINERY if path.startswith(_STDLIB) else _USER


def _kind(frame: FrameType) -> int:
    kind = _kinds[frame.f_code.co_filename] = _classify(frame.f_code, str(frame.f_globals.get("__name__")))
    return kind


def is_machinery(frame: FrameType) -> bool:
    kind = _kinds.get(frame.f_code.co_filename)
    return (_kind(frame) if kind is None else kind) not in (_USER, _LIBRARY)


def locate(frame: FrameType | None, stop: CodeType | None = None, outer: Site | None = None) -> Site | None:
    """The innermost line of the user's code from `frame` up to a frame that runs `stop`, or else `outer`'s line."""
    module = inside = None
    generated = False
    while frame is not None and (code := frame.f_code) is not stop:
        kind = _kinds.get(code.co_filename)
        if kind is None:
            kind = _kind(frame)
        if kind == _MACHINERY:
            if code is _MODULE_CALL_CODE and module is None:
                module = _module_of(frame)
        elif kind == _USER:
            return Site(code.co_filename, frame.f_lineno, module or _enclosing_module(frame), inside)
        elif kind == _LIBRARY:
            inside = inside or (code.co_filename, frame.f_lineno)
        elif kind == _GENERATED:
            generated = True
        elif generated:
            return Site("", 0)
        frame = frame.f_back
    if outer is not None:
        return Site(outer.file, outer.line, module or outer.module, inside or outer.inside)
    return Site(*inside, module) if inside else None


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_the_engine(frame: FrameType) -> CodeType | None:
    """Other code than torch's may hand a backward to the engine. Its line is not to blame for what the nodes do."""
    callers = (each for each in _callers(frame) if "run_backward" in each.f_code.co_names and not is_machinery(each))
    return next((each.f_code for each in callers), None)


def is_in_inductor() -> bool:
    """Its own modules call the code that it has generated, and whatever that calls."""
    if "torch._inductor.codecache" not in sys.modules:
        return False
    return any(_INDUCTOR in each.f_code.co_filename for each in _callers(sys._getframe(1)))


def entry_into(model: torch.nn.Module) -> Site | None:
    """The line from which this thread went into `model`, by calling it, a part of it or one of its methods."""
    parts = set(map(id, model.modules()))
    classes = [each for each in type(model).__mro__ if each is not torch.nn.Module]
    methods = {getattr(value, "__code__", None) for each in classes for value in vars(each).values()}
    outermost: FrameType | None = sys._getframe(1)
    for frame in _callers(outermost):
        if frame.f_code in methods or (frame.f_code is _MODULE_CALL_CODE and id(frame.f_locals["self"]) in parts):
            outermost = frame.f_back
    return locate(outermost)


def whereabouts(thread: int | None) -> tuple[Site | None, bool]:
    """Another thread's line, and whether it is inside a call of torch.distributed."""
    frame = sys._current_frames().get(thread or 0)
    return locate(frame), is_in_distributed(frame)


def is_in_distributed(frame: FrameType | None) -> bool:
    """Whether one of torch.distributed's own functions has made the innermost call."""
    modules = (str(each.f_globals.get("__name__")) for each in _callers(frame))
    innermost = next(
        (name for name in modules if not name.startswith(("repros.watch.", "repros.explainer.", "torch._dynamo."))),
        None,
    )
    return innermost == "torch.distributed.distributed_c10d"


def position(thread: int | None) -> object:
    """It stays the same for as long as that thread is inside one call from Python."""
    frame = sys._current_frames().get(thread or 0)
    return frame and (id(frame), id(frame.f_code), frame.f_lasti)


def _module_of(call: FrameType) -> weakref.ref[torch.nn.Module]:
    # Only torch's frame is asked for its locals: asking the user's would keep their tensors alive.
    module = call.f_locals["self"]
    key = id(module)
    if key not in _called:
        forget = _called.pop  # a module may die after this file's globals have
        _called[key] = weakref.ref(module, lambda _: forget(key, None))
        for frame in _callers(call):  # they will give it its name
            if frame.f_code is _MODULE_CALL_CODE:
                modules[id(frame.f_locals["self"])] = frame.f_locals["self"]
    return _called[key]


def _enclosing_module(start: FrameType) -> weakref.ref[torch.nn.Module] | None:
    frame = start.f_back
    for _ in range(_MODULE_SEARCH_DEPTH):
        if frame is None:
            break
        if frame.f_code is _MODULE_CALL_CODE:
            return _module_of(frame)
        frame = frame.f_back
    return None


def note_addition(module: torch.nn.Module, name: str, site: Site | None) -> None:
    if id(module) not in _additions:
        _additions[id(module)] = {}
        weakref.finalize(module, _additions.pop, id(module)).atexit = False
    _additions[id(module)][name] = site


def addition(module: torch.nn.Module, name: str) -> Site | None:
    """The line that gave `module` that child or parameter."""
    return _additions.get(id(module), {}).get(name)


def definition(function: Any, caller: Site | None) -> Site | None:
    """The line of a function's first decorator, or its `caller` if it is not the user's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    kind = code and _classify(code, str(function.__module__))
    if code and kind == _USER:
        return Site(code.co_filename, code.co_firstlineno)
    if code and caller and kind == _LIBRARY:
        return caller._replace(inside=(code.co_filename, code.co_firstlineno))
    return caller


def quoted(file: str, line: int) -> dict[str, Any]:
    return {"file": file, "line": line, "source": linecache.getline(file, line).strip()}
