"""See every save and every read, through saved-tensor hooks that otherwise change nothing.

Only the innermost pair of hooks applies, so each of the user's pairs is wrapped. Our own pair lies beneath
them, and does again what any hook turns off: the version check, and handing back the very object saved.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from repros import compat
from repros.explainer import overwritten
from repros.explainer.attributes import LostAttributes
from repros.explainer.blocks import Block
from repros.explainer.ledger import Saved
from repros.explainer.memory import Span, is_readable, is_wrapper, unobserved
from repros.explainer.modes import Modes
from repros.explainer.state import State, in_backward

_C: Any = torch._C
_next_node_number = _C._autograd._get_sequence_nr
COMPILED = "Compiled code ran. Its saved tensors are checked, but no line inside it can be named."
TO_SAVE = "_repros_to_save"  # on a custom Function's ctx: the ids of the tensors that it has yet to save
Pack = Callable[[Tensor], Any]
Unpack = Callable[[Any], Tensor]


def _without_history(tensor: Tensor) -> Tensor:
    if is_wrapper(tensor):
        return tensor.detach()
    with _C._DisableTorchDispatch():
        return tensor.detach()


def _is_saving(node: Any, tensor: Tensor, newest: int) -> bool:
    """Whether `node`, which made `tensor`, is also the one that saves it now."""
    announced = getattr(node, TO_SAVE, None) or []  # a custom Function's forward may have made newer nodes
    if id(tensor) in announced:
        announced.remove(id(tensor))
        return True
    return bool(node._sequence_nr() == newest)


def _reader() -> str | None:
    node = _C._current_autograd_node()
    return node.name() if node else None


class Hooks:
    def __init__(self, state: State, modes: Modes, lost: LostAttributes) -> None:
        self._state, self._modes, self._lost = state, modes, lost

    def _record(self, tensor: Tensor) -> Saved:
        state, thread = self._state, self._state.thread
        node_number, caller = _next_node_number() - 1, sys._getframe(1).f_back
        call = node_number, id(caller), caller and caller.f_lasti
        # One operation saves several tensors, and finding its line is slow. A checkpoint's inputs have no node.
        if call != thread.last_save[0] or thread.saving_inputs:
            thread.last_save = call, state.here()
        saved = Saved(tensor, thread.last_save[1], node_number)
        if saved.site is not None and not saved.site.file:
            state.note(COMPILED)
        for block in thread.blocks:
            if block.recomputing_in is not None:
                saved.spoiled_by = saved.spoiled_by or block.origin(tensor)
        return saved

    @compat.never_compile
    def pack(self, tensor: Tensor) -> Saved:
        with _C.DisableTorchFunction():
            saved = self._record(tensor)
            saved.tensor, saved.version, node = tensor, tensor._version, tensor.grad_fn
            # A node that held its own output would never be freed.
            if node and _is_saving(node, tensor, saved.node_number) and not self._state.thread.saving_inputs:
                saved.tensor, saved.made_by = _without_history(tensor), node.name()
            self._state.ledger.add(saved, tensor)
        return saved

    # How torch.utils.checkpoint marks hooks that are not the user's, and so not to be obeyed or warned about.
    pack._checkpoint_internal, pack._user_hooks = True, None

    @compat.never_compile
    def unpack(self, saved: Saved) -> Tensor:
        thread, tensor = self._state.thread, saved.tensor
        assert tensor is not None
        if thread.replay is not None and thread.replay.running:
            return thread.replay.unpacked[saved]
        with _C.DisableTorchFunction():
            if tensor._version != saved.version:
                self._fail_version_check(saved, tensor)
            self._check(saved, tensor)
        if thread.originals is not None:
            thread.originals.append(None if saved.made_by else tensor)
        return tensor

    def _fail_version_check(self, saved: Saved, tensor: Tensor) -> None:
        report = partial(overwritten.report, self._state, saved, reader=_reader(), silent=False)
        self._state.failed_version_check = True
        report(saved.bumped_by)
        if saved.changed_by not in (None, saved.bumped_by):  # mending only the first would leave this one
            report(saved.changed_by)
        made_by = saved.made_by or (tensor.grad_fn.name() if tensor.grad_fn else None)
        raise compat.version_error(tensor, made_by, saved.version)

    def _check(self, saved: Saved, unpacked: Tensor) -> None:
        """Report a change that the version counter missed, once it is known to matter."""
        thread = self._state.thread
        replay = thread.replay if not thread.unpacking else None  # else a checkpoint is reading its inputs
        if replay is not None:
            replay.unpacked[saved] = unpacked
        for suspect in (saved, saved.recomputed):
            if suspect is None or (suspect.before is None and suspect.checksum is None and not suspect.spoiled_by):
                continue
            if not in_backward():
                return
            with unobserved():
                spoiled = suspect.is_spoiled_in(unpacked)
            report = partial(overwritten.report, self._state, silent=True)
            if spoiled:
                suspect.site = saved.site
                blame = partial(report, suspect, reader=_reader())
                if replay is not None and suspect.before is not None:
                    replay.doubts.append((saved, [(suspect.changed_by, suspect.before), *suspect.later], blame))
                else:
                    blame(suspect.changed_by)
                return
            if suspect.spoiled_by is not None and not suspect.unread:
                report(suspect.spoiled_by, suspect.spoiled_by.changed_by, "read again by the recomputation")

    def wrap(self, pack: Pack, unpack: Unpack, block: Block | None) -> tuple[Pack, Unpack]:
        """The user's hooks, or those of the non-reentrant checkpoint `block`, with ours round them."""
        state = self._state

        def watched_pack(tensor: Tensor) -> Saved:
            with _C.DisableTorchFunction():
                saved = self._record(tensor)
                if is_readable(tensor):
                    saved.span = Span(tensor)
                    state.ledger.add(saved, tensor)
            if block is not None:
                block.add_save(saved)  # first, because a recomputation's last pack raises to stop it
            saved.payload = pack(tensor)
            saved.attributes, saved.source = tuple(vars(tensor)), weakref.ref(tensor)
            return saved

        def watched_unpack(saved: Saved) -> Tensor:
            thread = state.thread
            if thread.replay is not None and thread.replay.running:
                return thread.replay.unpacked[saved]
            originals, thread.originals = thread.originals, None
            thread.unpacking.append((block, sys._getframe()))
            try:
                with self._modes.watching_operators():
                    tensor = unpack(saved.payload)
            finally:
                thread.unpacking.pop()
                thread.originals = originals
            if originals is not None:
                originals.append(None)
            if isinstance(tensor, Tensor):  # if not, autograd has an error for it
                with _C.DisableTorchFunction():
                    self._check(saved, tensor)
                    if originals is not None:
                        how = "non-reentrant" if block else "hooks"
                        recent = getattr(saved.source and saved.source(), "__dict__", ())
                        self._lost.expect(tensor, {*saved.attributes, *recent, *vars(tensor)}, saved.site, how)
            return tensor

        wrapped = compat.never_compile(watched_pack)
        if isinstance(pack, type(wrapped)):
            wrapped.__dict__ = pack.__dict__  # checkpointing keeps state on its hook, and reads it off the stack
        return wrapped, compat.never_compile(watched_unpack)

    def with_originals(self, read: Callable[[], Sequence[Any]]) -> list[Any]:
        """What `read` unpacks, with the saved objects themselves wherever autograd without hooks gives those."""
        thread = self._state.thread
        originals: list[Tensor | None] = []
        outer, thread.originals = thread.originals, originals
        try:
            values = list(read())
        finally:
            thread.originals = outer
        positions = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
        for at, original in zip(positions, originals, strict=True) if len(positions) == len(originals) else ():
            values[at] = values[at] if original is None else original
        return values
