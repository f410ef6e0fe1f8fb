"""See every save and every read, through saved-tensor hooks that otherwise change nothing.

Only the innermost pair of hooks applies, so each of the user's pairs is wrapped. Our own pair lies beneath
them, and does again what any hook turns off: its checks, and handing back the very object saved.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any, Literal

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from repros.watch import compat, graph, keys
from repros.watch.checkpoints import Pairing
from repros.watch.compat import is_dynamo_tracing
from repros.watch.dispatch import Dispatch
from repros.watch.events import Checkpoint, FlaggedRead, Handed, Packed, Read, Save, Saved, Unpacked
from repros.watch.observers import Call, Patcher
from repros.watch.runtime import COMPILED, Runtime
from repros.watch.sites import Site

_C: Any = torch._C
_no_torch_function = _C.DisableTorchFunction
_CHECKPOINT_GLOBALS = vars(torch.utils.checkpoint)
_TO_SAVE = "_repros_to_save"  # on a custom Function's ctx: the ids of the tensors that it has yet to save
_HAS_OUTPUT = "repros.output"  # in a node's metadata: it has saved the output of its in-place operator
_FLAG_CHANGED = (
    "A saved tensor's requires_grad changed ahead of a backward with create_graph. Under saved-tensor hooks, and so "
    "under the watch, second derivatives go by the earlier setting."
)
_DETACHED = (  # autograd's own words
    "Trying to use a saved tensor that has been detached in-place, i.e. with .detach_().This is not supported, please "
    "use out-of-place `.detach()` instead"
)
Pack = Callable[[Tensor], Any]
Unpack = Callable[[Any], Tensor]


def _is_own_output(node: Any, tensor: Tensor, newest: int) -> bool:
    """Whether `node`, which made `tensor`, is also the one that saves it now."""
    announced = getattr(node, _TO_SAVE, None) or []  # a custom Function's forward may have made newer nodes
    if id(tensor) in announced:
        announced.remove(id(tensor))
        return True
    # A tangent's nodes come between a node and the saving of its output. So do those of an in-place foreach operator.
    is_own = graph.number_of(node) == newest or forward_ad._current_level >= 0
    if tensor._version and hasattr(type(node), "_raw_saved_result") and _HAS_OUTPUT not in node.metadata:
        is_own = node.metadata[_HAS_OUTPUT] = True
    return is_own


def _saves_inputs(caller: FrameType | None) -> bool:
    """Whether it is a non-reentrant checkpoint, which in newer releases saves its inputs with no node."""
    return bool(caller and caller.f_globals is _CHECKPOINT_GLOBALS and "_make_saved_tensor" in caller.f_code.co_names)


def _detached(tensor: Tensor) -> Tensor:
    """In sight of dispatch modes, as autograd's own detaching of a saved output is."""
    with _C._ExcludeDispatchKeyGuard(keys.BOTH):
        return tensor.detach()


def _unwatched(tensor: Tensor) -> Saved:
    saved = Saved(None, -1, None)
    saved.kept, saved.version = tensor, tensor._version
    if graph.has_history(tensor):
        saved.kept, saved.made_by = _detached(tensor), ""
    return saved


class _Token:
    """Shared by all live saves, so that it dies with the last of them."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.unpacking: list[tuple[Pairing | None, CodeType]] = []  # the wrapped unpack hooks that are running
        self.originals: list[Tensor | None] | None = None  # filled while saved tensors are read from Python
        self.substitutes: Mapping[Saved, Tensor] | None = None
        self.flags_every_read = False
        self.last_save: tuple[object, Site | None] = None, None  # which call it was, and its line


class Hooks:
    def __init__(self, runtime: Runtime, dispatch: Dispatch) -> None:
        self._runtime, self._dispatch, self.thread = runtime, dispatch, _PerThread()
        self._on_save, self._on_read = runtime.handlers[Save], runtime.handlers[Read]
        self._token = weakref.ref(_Token())
        self._python_has_saved = False  # until a custom Function has, no save can be read from Python
        self._keep_guarded, self._tell_of_read = runtime.guard(self._keep), runtime.guard(self._read)
        # Always these objects. An old torch frees a pair that a node pops, and then puts it back for the next node.
        self.own: tuple[Pack, Unpack] = self.pack, self.unpack
        self.saving_threads: set[int] = set()
        self.on_save_outside_blocks: Callable[[], object] = lambda: None

    @property
    def holds_anything(self) -> bool:
        return self._token() is not None

    def _record(self, hooks: Literal["user", "checkpoint"] | None, caller: Any, first: Saved | None = None) -> Saved:
        """`first` is the save that this one is a recomputation of."""
        runtime, thread, node_number = self._runtime, self.thread, graph.next_node_number() - 1
        call, (last_call, site) = (node_number, id(caller), caller and caller.f_lasti), thread.last_save
        if first is not None:
            site = first.site
        elif call != last_call or _saves_inputs(caller):  # one operation saves several, and finding its line is slow
            site = runtime.here(caller, True)
            thread.last_save = call, site
            self.saving_threads.add(threading.get_ident())
            if site is not None and not site.file:
                runtime.note(COMPILED)
        saved = Saved(site, node_number, hooks)
        saved.token = self._token()
        if saved.token is None or self._dispatch.thread.skips_writes:
            self._hold(saved)
        if not runtime.backwards.running:
            saved.is_from_forward = True
            if not runtime.checkpoints.all and runtime.closely.count_save():
                self._dispatch.set_keys()
        return saved

    def record_kept(self, caller: FrameType | None) -> Saved:
        """For a tensor that backward will get from Python, and so unchecked, as from the user's hooks."""
        return self._hold(Saved(self._runtime.here(caller), graph.next_node_number() - 1, "user"))

    def _hold(self, saved: Saved) -> Saved:
        saved.token = self._token()
        if saved.token is None:
            saved.token = token = _Token()
            self._token = weakref.ref(token)
            graph.graphs_were_freed()
        if self._dispatch.thread.skips_writes:
            self._dispatch.skip_writes(False)
        return saved

    def _keep(self, tensor: Tensor, caller: FrameType | None) -> Saved | None:
        runtime = self._runtime
        if runtime.is_tracing():
            return None
        saved = self._record(None, caller)
        saved.kept, saved.version, saved.required_grad = tensor, tensor._version, tensor.requires_grad
        node = graph.history_of(tensor) if saved.required_grad else None
        # A node that held its own output would never be freed.
        if node and _is_own_output(node, tensor, saved.node_number) and not _saves_inputs(caller):
            saved.kept, saved.made_by, saved.required_grad = _detached(tensor), node.name(), None
        elif node:
            saved.had_history = True
        if self._on_save:
            save = Save(saved, tensor, self._dispatch.thread.writing, runtime.checkpoints.all)
            for handler in self._on_save:
                handler(save)
        elif not runtime.blocks:
            self.on_save_outside_blocks()
        return saved

    def _read(self, saved: Saved, tensor: Tensor, stale: bool, is_flagged: bool, goes_to_python: bool) -> None:
        runtime, is_nested = self._runtime, bool(self.thread.unpacking)
        if torch.is_grad_enabled() and saved.required_grad not in (None, tensor.requires_grad):
            runtime.note(_FLAG_CHANGED)
        if self._on_read:
            runtime.emit(Read(saved, tensor, stale, is_nested))
        if is_flagged:
            runtime.emit(FlaggedRead(saved, tensor, stale, is_nested))
        if goes_to_python:
            runtime.emit(Unpacked(saved, tensor))

    @compat.never_compile
    def pack(self, tensor: Tensor) -> Saved:
        with _no_torch_function():
            return self._keep_guarded(tensor, sys._getframe().f_back) or _unwatched(tensor)

    # How torch.utils.checkpoint marks hooks that are not the user's, and so not to be obeyed or warned about.
    pack._checkpoint_internal, pack._user_hooks = True, None

    @compat.never_compile
    def unpack(self, saved: Saved) -> Tensor:
        tensor: Any = saved.kept
        if is_dynamo_tracing():  # for compiled autograd, ahead of which `any_is_stale` has done the check
            return tensor  # type: ignore[no-any-return]
        thread = self.thread
        if thread.substitutes is not None:
            return thread.substitutes[saved]
        with _no_torch_function():
            self._runtime.backwards.note_read(saved)
            if saved.had_history and not tensor.requires_grad:
                raise RuntimeError(_DETACHED)
            stale = tensor._version != saved.version
            is_flagged = bool(stale or saved.attached or thread.flags_every_read)
            if is_flagged or self._on_read or torch.is_grad_enabled():
                self._tell_of_read(saved, tensor, stale, is_flagged, False)
            if stale:
                node = graph.history_of(tensor)
                raise compat.version_error(tensor, saved.made_by or (node.name() if node else None), saved.version)
        if thread.originals is not None:
            thread.originals.append(tensor if saved.made_by is None else None)
        return tensor  # type: ignore[no-any-return]

    def _record_wrapped(
        self, pairing: Pairing | None, firsts: Iterator[Saved | None] | None, tensor: Tensor, caller: FrameType | None
    ) -> Saved | None:
        runtime, first = self._runtime, next(firsts, None) if firsts else None
        if runtime.is_tracing():
            return None
        saved = self._record("checkpoint" if pairing else "user", caller, first)
        checkpoints: Sequence[Checkpoint] = runtime.checkpoints.all
        if not checkpoints and (served := runtime.backwards.served()):  # a backward inside a checkpoint's forward
            checkpoints = served.checkpoints
        for handler in self._on_save:
            handler(Save(saved, tensor, self._dispatch.thread.writing, checkpoints, first is not None))
        if first is not None:
            first.recomputed = saved
        elif pairing and not firsts:
            pairing.add(saved)
        return saved

    def wrap(
        self, pack: Pack, unpack: Unpack, pairing: Pairing | None = None, firsts: Iterator[Saved | None] | None = None
    ) -> tuple[Pack, Unpack]:
        """`pairing` is given for a non-reentrant checkpoint's hooks, and `firsts` too for its recomputation's."""
        self._dispatch.gradient_hooks.may_exist |= pairing is None
        thread, record = self.thread, self._runtime.guard(partial(self._record_wrapped, pairing, firsts))

        def watched_pack(tensor: Tensor) -> tuple[Saved | None, Any]:
            with _no_torch_function():  # ahead of `pack`, which raises to stop a recomputation
                saved = record(tensor, sys._getframe().f_back)
            payload = pack(tensor)
            if saved and (self._python_has_saved or _saves_inputs(sys._getframe().f_back)):
                with _no_torch_function():
                    self._runtime.emit(Packed(saved, tensor))
            return saved, payload

        def watched_unpack(packed: tuple[Saved | None, Any]) -> Tensor:
            saved, payload = packed
            if is_dynamo_tracing():
                return unpack(payload)
            if saved and thread.substitutes is not None:
                return thread.substitutes[saved]
            originals, thread.originals = thread.originals, None
            try:
                thread.unpacking.append((pairing, sys._getframe().f_code))
                tensor = unpack(payload)
            finally:
                del thread.unpacking[-1:]
                thread.originals = originals
            if originals is not None:
                originals.append(None)
            if saved and isinstance(tensor, Tensor):  # if it is no tensor, autograd has an error for it
                self._runtime.backwards.note_read(saved)
                with _no_torch_function():
                    self._tell_of_read(saved, tensor, False, True, originals is not None)
                saved.recomputed = None
            return tensor

        wrapped = compat.never_compile(watched_pack)
        if isinstance(pack, type(wrapped)):
            wrapped.__dict__ = pack.__dict__  # checkpointing keeps state on its hook, and reads it off the stack
        return wrapped, compat.never_compile(watched_unpack)

    @contextlib.contextmanager
    def substituting(self, values: Mapping[Saved, Tensor]) -> Iterator[None]:
        """For running a node again: it unpacks these, and no hook or subscriber hears of it."""
        try:
            self.thread.substitutes = values
            yield
        finally:
            self.thread.substitutes = None

    def any_is_stale(self, roots: Sequence[Any]) -> bool:
        """Whether the version check would fail for a tensor that this graph has saved."""
        saves: dict[Saved, Tensor] = defaultdict(partial(torch.empty, 0))
        with self.substituting(saves):
            for node in graph.nodes_from(roots):
                graph.is_freed(node)  # which asks for each
        return any(each.kept is not None and each.kept._version != each.version for each in saves)

    def install(self, patcher: Patcher) -> None:
        """Where Python code reads saved tensors, it gets the objects that it would get unwatched."""

        @functools.cache
        def patch_saved_tensors() -> None:
            patcher.observe_attribute(BackwardCFunction, "saved_tensors", self._give_originals, None)

        def announce_saves(call: Call) -> None:
            patch_saved_tensors()
            self._python_has_saved = True
            setattr(call.args[0], _TO_SAVE, list(map(id, call.args[1:])))

        patcher.observe(BackwardCFunction, "save_for_backward", announce_saves)
        if "_make_saved_tensor" in _CHECKPOINT_GLOBALS:
            patcher.observe(torch.utils.checkpoint._CheckpointFrame, "get_inputs", self._give_originals)

    def _give_originals(self, call: Call) -> None:
        thread, originals = self.thread, list[Tensor | None]()

        def swap() -> None:
            values = list(call.result)
            positions = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
            if len(positions) == len(originals):
                for at, original in zip(positions, originals, strict=True):
                    if original is None:
                        self._runtime.emit(Handed(values[at]))
                    else:
                        values[at] = original
            call.result = type(call.result)(values)

        call.on_return(swap)
        call.afterwards.append(partial(setattr, thread, "originals", thread.originals))
        thread.originals = originals
