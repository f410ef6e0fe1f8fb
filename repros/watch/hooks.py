"""See every save and every read, through saved-tensor hooks that otherwise change nothing.

Only the innermost pair of hooks applies, so each of the user's pairs is wrapped. Our own pair lies beneath
them, and does again what any hook turns off: the version check, and handing back the very object saved.
"""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.utils.checkpoint
from torch import Tensor

from repros import compat
from repros.watch import keys
from repros.watch.backwards import in_backward
from repros.watch.checkpoints import Checkpoints, Pairing
from repros.watch.core import COMPILED, Runtime
from repros.watch.dispatch import Dispatch
from repros.watch.events import Checkpoint, Handed, Packed, Read, Save, Saved, Write
from repros.watch.graph import next_node_number
from repros.watch.memory import without_history

_C: Any = torch._C
push_hooks, pop_hooks = _C._autograd._push_saved_tensors_default_hooks, _C._autograd._pop_saved_tensors_default_hooks
_CHECKPOINT = inspect.unwrap(torch.utils.checkpoint.checkpoint).__code__
TO_SAVE = "_repros_to_save"  # on a custom Function's ctx: the ids of the tensors that it has yet to save
Pack = Callable[[Tensor], Any]
Unpack = Callable[[Any], Tensor]
_Kept = tuple[Saved, "str | None"]  # for an output, with the node that made it


def _is_saving(node: Any, tensor: Tensor, newest: int) -> bool:
    """Whether `node`, which made `tensor`, is also the one that saves it now."""
    announced = getattr(node, TO_SAVE, None) or []  # a custom Function's forward may have made newer nodes
    if id(tensor) in announced:
        announced.remove(id(tensor))
        return True
    return bool(node._sequence_nr() == newest)


class _Token:
    """Shared by all live saves, so that it dies with the last of them."""


class Hooks:
    def __init__(self, runtime: Runtime, dispatch: Dispatch, checkpoints: Checkpoints) -> None:
        self._runtime, self._thread = runtime, runtime.thread
        self._dispatch, self._checkpoints = dispatch, checkpoints
        self._on_save, self._on_packed = runtime.events.handlers(Save), runtime.events.handlers(Packed)
        self._on_read = runtime.events.handlers(Read)
        self._token = weakref.ref(_Token())
        # Always these objects. An old torch frees a pair that a node pops, and then puts it back for the next node.
        self.own: tuple[Pack, Unpack] = self.pack, self.unpack
        self.python_has_saved = False  # until a custom Function has, no save can be read from Python
        self.resting: set[int] = set()  # threads that watch no writes until something is saved

    @property
    def holds_anything(self) -> bool:
        return self._token() is not None

    def _record(self, hooks: Literal["user", "checkpoint"] | None, first: Saved | None = None) -> Saved:
        """`first` is the save that this one is a recomputation of."""
        runtime, thread = self._runtime, self._thread
        node_number, caller = next_node_number() - 1, sys._getframe(1).f_back
        call, (last_call, site) = (node_number, id(caller), caller and caller.f_lasti), thread.last_save
        # One operation saves several tensors, and finding its line is slow. A checkpoint's inputs have no node.
        if first is not None:
            site = first.site
        elif call != last_call or thread.saving_inputs:
            site = runtime.here(caller)
            thread.last_save = call, site
            runtime.saving_threads.add(threading.get_ident())
            if site is not None and not site.file:
                runtime.note(COMPILED)
        saved = Saved(site, node_number, hooks)
        saved.token = self._token()
        if saved.token is None:
            saved.token = token = _Token()
            self._token = weakref.ref(token)
        if self.resting:
            self.wake()
        if not runtime.running:  # a device's thread has node numbers of its own
            saved.backwards = runtime.running
            if runtime.closely.is_due and not thread.checkpoints:
                runtime.closely.wake()
        return saved

    def wake(self) -> None:
        if threading.get_ident() in self.resting:
            self.resting.discard(threading.get_ident())
            keys.switch(keys.WRITES, bool(self._runtime.events.handlers(Write)))

    @compat.never_compile
    def pack(self, tensor: Tensor) -> _Kept:
        thread = self._thread
        with _C.DisableTorchFunction():
            saved, node, made_by = self._record(None), tensor.grad_fn, None
            saved.kept, saved.version = tensor, tensor._version
            # A node that held its own output would never be freed.
            if node and _is_saving(node, tensor, saved.node_number) and not thread.saving_inputs:
                saved.kept, made_by = without_history(tensor), node.name()
            if self._on_save:
                save = Save(saved, tensor, thread.writing, thread.checkpoints)
                for handler in self._on_save:
                    handler(save)
            elif not self._runtime.blocks and thread.shed and not in_backward():
                thread.shed()
            return saved, made_by

    # How torch.utils.checkpoint marks hooks that are not the user's, and so not to be obeyed or warned about.
    pack._checkpoint_internal, pack._user_hooks = True, None

    @compat.never_compile
    def unpack(self, packed: _Kept) -> Tensor:
        thread, (saved, made_by) = self._thread, packed
        tensor = saved.kept
        assert tensor is not None
        if thread.substitutes is not None:
            return thread.substitutes[saved]
        originals = thread.originals
        with _C.DisableTorchFunction():
            stale = tensor._version != saved.version
            if stale or saved.attached or thread.hears_every_read:
                self._runtime.events.emit(Read(saved, tensor, stale, bool(thread.unpacking)))
            if stale:
                made_by = made_by or (tensor.grad_fn.name() if tensor.grad_fn else None)
                raise compat.version_error(tensor, made_by, saved.version)
        if originals is not None:
            originals.append(None if made_by else tensor)
        return tensor

    def push(self, pack: Pack, unpack: Unpack) -> None:
        """Push the user's hooks, or those by which a non-reentrant checkpoint's run begins, with ours round them."""
        thread, pairing, again_in = self._thread, None, None
        if getattr(pack, "__module__", "") == "torch.utils.checkpoint":
            if "_recomputation_hook" not in pack.__qualname__:
                pairing = Pairing(Checkpoint(self._runtime.here(), reentrant=False))
            elif thread.unpacking and isinstance(unpacked := thread.unpacking[-1][0], Pairing):
                pairing, again_in = unpacked, thread.unpacking[-1][1]
        push_hooks(*self.wrap(pack, unpack, pairing, pairing.again() if pairing and again_in else None))
        thread.pushed.append((pack, unpack))
        if pairing is None:
            thread.hooks.append(None)
        else:
            thread.hooks.append(self._checkpoints.enter(pairing.checkpoint, bool(again_in), again_in or _CHECKPOINT))

    def pop(self) -> None:
        pop_hooks()
        del self._thread.pushed[-1:]
        if self._thread.hooks and (leave := self._thread.hooks.pop()):
            leave()

    def wrap(
        self, pack: Pack, unpack: Unpack, pairing: Pairing | None = None, firsts: Iterator[Saved | None] | None = None
    ) -> tuple[Pack, Unpack]:
        """`pairing` is given for a non-reentrant checkpoint's hooks, and `firsts` too for its recomputation's."""
        thread = self._thread

        def watched_pack(tensor: Tensor) -> tuple[Saved, Any]:
            first = next(firsts, None) if firsts else None
            with _C.DisableTorchFunction():
                saved = self._record("checkpoint" if pairing else "user", first)
                checkpoints: Sequence[Checkpoint] = thread.checkpoints
                if not checkpoints and (caller := self._runtime.served()):  # a backward inside a checkpoint's forward
                    checkpoints = caller.checkpoints
                for handler in self._on_save:
                    handler(Save(saved, tensor, thread.writing, checkpoints, first is not None))
            # Before `pack`, which raises to stop a recomputation.
            if first is not None:
                first.recomputed = saved
            elif pairing and not firsts:
                pairing.add(saved)
            payload = pack(tensor)
            if self.python_has_saved or thread.saving_inputs:
                for told in self._on_packed:
                    told(Packed(saved, tensor))
            return saved, payload

        def watched_unpack(packed: tuple[Saved, Any]) -> Tensor:
            saved, payload = packed
            if thread.substitutes is not None:
                return thread.substitutes[saved]
            originals, thread.originals = thread.originals, None
            thread.unpacking.append((pairing, sys._getframe().f_code))
            # The checkpoint's own code asks every recomputed tensor for its shape, which is slow under a mode.
            restore = self._dispatch.as_in_forward() if pairing and saved.recomputed is None else None
            try:
                tensor = unpack(payload)
            finally:
                if restore:
                    restore()
                thread.unpacking.pop()
                thread.originals = originals
            if originals is not None:
                originals.append(None)
            if isinstance(tensor, Tensor):  # if not, autograd has an error for it
                with _C.DisableTorchFunction():
                    for handler in self._on_read:
                        handler(Read(saved, tensor, False, bool(thread.unpacking)))
                    if originals is not None:
                        self._runtime.events.emit(Handed(saved, tensor))
            saved.recomputed = None
            return tensor

        wrapped = compat.never_compile(watched_pack)
        if isinstance(pack, type(wrapped)):
            wrapped.__dict__ = pack.__dict__  # checkpointing keeps state on its hook, and reads it off the stack
        return wrapped, compat.never_compile(watched_unpack)

    def with_originals(self, read: Callable[[], Sequence[Any]]) -> list[Any]:
        """What `read` unpacks, with the saved objects themselves wherever autograd without hooks gives those."""
        thread = self._thread
        originals: list[Tensor | None] = []
        outer, thread.originals = thread.originals, originals
        try:
            values = list(read())
        finally:
            thread.originals = outer
        positions = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
        if len(positions) == len(originals):
            for at, original in zip(positions, originals, strict=True):
                values[at] = values[at] if original is None else original
        return values
