"""Connect the watch's events to the ledger, and judge each read."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from torch import Tensor

from repros.base.messages import IN_PLACE
from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.audit import Audit
from repros.explainer.detectors.overwritten.captures import Captures
from repros.explainer.detectors.overwritten.contexts import Contexts
from repros.explainer.detectors.overwritten.entry import Circumstances, Entry, Suspicion, Taint
from repros.explainer.detectors.overwritten.functions import FunctionBackward
from repros.explainer.detectors.overwritten.history import WriteRecord
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.explainer.detectors.overwritten.pending import PendingChecks
from repros.explainer.detectors.overwritten.proof import gets_the_new
from repros.explainer.detectors.overwritten.recomputation import Recomputation
from repros.explainer.detectors.overwritten.replay import Replay
from repros.explainer.detectors.overwritten.storage import Storage
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Watch,
    current_node_name,
    events,
    in_backward,
    is_custom_function,
    is_wrapper,
    key_of,
    nodes_from,
    number_of,
    parts_of,
    unobserved,
    was_made_since,
)

_RECOMPUTED = "read again by the recomputation"


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.replay: Replay | None = None
        self.functions: list[FunctionBackward] = []  # those that are running


def _same_place(one: Entry, other: Entry) -> bool:
    ours, theirs = one.where(), other.where()
    return ours is not None and theirs is not None and ours.place == theirs.place


def _is_written_again(entry: Entry, taint: Taint) -> bool:
    """The recomputation saved a tensor from outside and then wrote to it. That write is judged, and only once."""
    is_written = entry.history is not None and any(snapshot.write for snapshot in entry.history.snapshots)
    return is_written and entry.span is not None and entry.span.key in [each.span.key for each in taint.origins]


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._thread = watch, _PerThread()
        self._ledger, self._checks = Ledger(watch), PendingChecks(watch)
        self._contexts, self._stale_reads = Contexts(watch, self._ledger), 0
        self._audit = Audit(watch, self._checks)
        self._last_backward = 0  # the nodes that are older than it have lower numbers
        on = watch.on
        on(events.Save, self._save)
        on(events.Write, self._ledger.writing)
        on(events.AddressTaken, self._ledger.exposed)
        on(events.StorageShrunk, self._ledger.released)
        on(events.Gathered, self._ledger.gathered)
        on(events.FlaggedRead, self._read)
        on(events.FunctionBackwardStart, self._function_start)
        on(events.FunctionBackwardEnd, self._function_end)
        on(events.CheckpointStart, self._checkpoint_start)
        on(events.CheckpointEnd, self._checkpoint_end)
        on(events.BackwardStart, self._backward_start)
        on(events.BackwardEnd, self._backward_end)
        on(events.TracedBackwardFailed, self._traced_backward_failed)
        on(events.StepEnd, self._step_end)
        on(events.Closing, lambda _: self._checks.ask())

    def _save(self, save: events.Save) -> None:
        saved = save.saved
        if saved.hooks == "checkpoint" and not save.is_recomputed and save.checkpoints:
            recomputation = save.checkpoints[-1].attached.get(self)
            if recomputation and recomputation.captures.will_make_anew(save):
                return
        self._ledger.add(saved, save.tensor, may_hold=save.is_recomputed)
        if save.during is not None:
            self._saved_by_a_write(save, save.during)
        elif self._audit.left and saved.is_from_forward and not save.checkpoints and self._watch.is_close():
            # A wrapper may hold a collective's result that is yet to arrive.
            self._audit.add(() if is_wrapper(save.tensor) else self._ledger.entries(saved))
        for checkpoint in save.checkpoints:
            recomputation = checkpoint.attached.get(self)
            if recomputation and recomputation.is_followed:
                entries = self._ledger.entries(saved)
                if entries and not entries[0].unread:
                    recomputation.saved(saved, entries[0], save.tensor)

    def _saved_by_a_write(self, save: events.Save, write: events.Write) -> None:
        """A writing operator saves its output afterwards, and its inputs before: `x.mul_(x)` spoils its own."""
        if write.operator.fills_own_saves:
            # In training mode, backward uses the batch's statistics and not the running ones.
            if write.operator.is_batch_norm and key_of(save.tensor) in map(key_of, write.targets):
                for entry in self._ledger.entries(save.saved):
                    entry.unread = True
        elif not was_made_since(save.tensor, write.first_node):
            keys = {key_of(part) for part in parts_of(save.tensor)}
            for target in write.targets:
                for part in parts_of(target):
                    if key_of(part) in keys:
                        self._ledger.before(write, target, part)

    def _read(self, read: events.Read) -> None:
        entries = self._ledger.entries(read.saved)
        if read.stale:
            self._report_stale(read, entries)
            return
        replay = None if read.nested else self._thread.replay
        if replay is not None:
            replay.unpacked[read.saved] = read.tensor
        recomputed = read.saved.recomputed
        if recomputed is not None:
            again = self._ledger.entries(recomputed)
            # The forward's entry matters only for what the recomputation did not make anew, such as a weight.
            is_suspect = entries and again and self._ledger.is_suspect(entries[0])
            if not is_suspect or not _same_place(entries[0], again[0]):
                entries = again
        for at, entry in enumerate(entries):
            if entry.checksum is not None and entry.span and entry.span.key in map(key_of, parts_of(read.tensor)):
                self._audit.check(entry, current_node_name())
            if entry.storage or entry.taint or entry.shard:
                self._judge(read, entry, at, replay)

    def _judge(self, read: events.Read, entry: Entry, at: int, replay: Replay | None) -> None:
        is_suspect = self._ledger.is_suspect(entry)
        if not (is_suspect or entry.taint) or not in_backward() or not self._watch.can_use_tensors():
            return
        parts, reader = parts_of(read.tensor), current_node_name()
        part = parts[at] if at < len(parts) else None
        given = part if len(parts) == 1 and not read.nested else None
        if entry.taint and not _is_written_again(entry, entry.taint):
            tell = partial(self._checks.add, reader=_RECOMPUTED)
            if replay and entry.right is not None and len(parts) == 1:
                replay.recomputed.append((read.saved, entry.right, entry.taint, tell))
            else:
                self._hear(_RECOMPUTED, given, entry.taint, entry.right)
        if not is_suspect or part is None or entry.span is None:
            return
        with unobserved():
            # In the same memory it is the tensor itself, though perhaps in another shape. A hook may have copied it.
            now = part if entry.kept is not None or key_of(part) == entry.span.key else entry.span.tensor()
            suspicion = None if now is None else self._ledger.suspicion(entry, now)
            if now is None or suspicion is None:
                return
            before = entry.history.before if entry.history and not suspicion.shard else None
            gets_these = None if now is part else gets_the_new(self._watch, part, before, now)

        suspicion = suspicion._replace(circumstances=self._circumstances(entry, suspicion.changes[0][0]))

        def settled(suspicion: Suspicion) -> None:
            is_wrong = suspicion.is_wrong if gets_these is None else gets_these
            taint = Taint((suspicion._replace(site=read.saved.site),), is_wrong)
            self._hear(reader, given, taint, before if now is part else None)

        if replay and entry.history and before is not None and len(parts) == 1:
            replay.checks.append((read.saved, entry.history, suspicion, settled))
        else:
            settled(suspicion)

    def _hear(self, reader: str | None, tensor: Tensor | None, taint: Taint, right: Tensor | None) -> None:
        """Backward has been given `tensor`. Only what a Function of the job's does with it can still clear it."""
        functions = self._thread.functions
        if functions and functions[-1].is_reading() and tensor is not None and not taint.is_routine:
            functions[-1].suspect(tensor, taint, right)
        else:
            self._checks.add(taint, reader)

    def _function_start(self, start: events.FunctionBackwardStart) -> None:
        self._thread.functions.append(FunctionBackward(self._watch, self._checks, start))
        for suspect in self._contexts.suspects(start.ctx):
            self._hear(start.ctx.name(), *suspect)

    def _function_end(self, end: events.FunctionBackwardEnd) -> None:
        if self._thread.functions:
            self._thread.functions.pop().end(end)
        if (backward := self._watch.backward) and not backward.keeps_graph:
            self._contexts.forget(end.ctx)

    def _circumstances(self, entry: Entry, write: WriteRecord | None) -> Circumstances:
        if write is None or not isinstance(entry.storage, Storage):
            return Circumstances()
        if write.agent == "ddp":
            return Circumstances(is_ddp_alone={each.agent for each in entry.storage.versions.bumps(entry)} == {"ddp"})
        backward, span = self._watch.backward, entry.where()
        if backward is None or span is None or entry.node_number >= self._last_backward:
            return Circumstances()
        newer = self._ledger.saves_since_write(span.key)
        return Circumstances(is_carried=any(each.node_number in backward.read for each in newer))

    def _report_stale(self, read: events.Read, entries: list[Entry]) -> None:
        self._stale_reads += 1
        blamed = (each.storage.versions.blame(each) if isinstance(each.storage, Storage) else None for each in entries)
        write, reader = next(filter(None, blamed), None), _RECOMPUTED if read.nested else current_node_name()
        span = entries[0].where() if entries else None
        seen = self._circumstances(entries[0], write) if entries else Circumstances()
        wording.report(Reporter(self._watch), read.saved.site, span, write, reader, seen, silent=False)
        # Mending only that write would leave an earlier, silent one.
        for entry, part in zip(entries, parts_of(read.tensor), strict=False):
            snapshots = entry.history.snapshots if entry.history else []
            if write and snapshots and snapshots[0].order < write.order and self._watch.can_use_tensors():
                with unobserved():
                    suspicion = self._ledger.suspicion(entry, part)
                if suspicion:
                    self._checks.add(Taint((suspicion,), suspicion.is_wrong), reader, besides=write)

    def _checkpoint_start(self, start: events.CheckpointStart) -> None:
        attached = start.checkpoint.attached
        if not start.recomputing:
            captures = Captures(self._watch, self._ledger, start.checkpoint.site, start.arguments)
            attached[self] = Recomputation(self._watch, self._ledger, captures)
            self._watch.in_checkpoint(start, captures.in_forward)
        elif recomputation := attached.get(self):
            for entry in recomputation.captures.audited:
                self._audit.check(entry, _RECOMPUTED)
            if recomputation.begin(start.arguments):
                self._watch.in_checkpoint(start, recomputation.in_recomputation)

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        if recomputation := end.checkpoint.attached.get(self):
            if end.recomputing:
                backward = self._watch.backward
                recomputation.end(keeps_graph=backward is None or backward.keeps_graph)
            else:
                (captures := recomputation.captures).forward_ended()
                if self._audit.left and self._watch.is_close():
                    captures.audited = captures.from_outside()
                    self._audit.add(captures.audited)

    def _backward_start(self, start: events.BackwardStart) -> None:
        """Hook the nodes that hold a copied tensor now: the engine keeps a node's inputs only if it had a hook."""
        if self._thread.functions:
            self._thread.functions[-1].give_up()
        handles, numbers = [], self._ledger.nodes_with_copies()
        roots = start.roots if numbers else []  # most steps copy nothing, and need no walk
        for node in nodes_from(roots):
            # A Python backward may have side effects, so it is never run again.
            if not is_custom_function(node) and number_of(node) in numbers:
                handles += self._watch.hook_node(node, partial(self._node_start, node), self._node_end)
        start.attached[self] = handles, self._stale_reads

    def _set_replay(self, replay: Replay | None) -> None:
        self._thread.replay = replay
        self._watch.flag_every_read(replay is not None)

    def _node_start(self, node: Any, _: object) -> None:
        self._set_replay(Replay(self._watch, node))

    def _node_end(self, _: object, incoming: tuple[Tensor | None, ...]) -> None:
        replay = self._thread.replay
        self._set_replay(None)
        if replay is not None:
            replay.settle(incoming)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        handles, stale_reads = end.start.attached.pop(self, ((), 0))
        for handle in handles:
            handle.remove()
        if in_backward():
            return
        self._set_replay(None)
        self._last_backward = end.start.next_node
        if isinstance(end.error, RuntimeError) and IN_PLACE in str(end.error) and stale_reads == self._stale_reads:
            wording.report_unwatched(Reporter(self._watch), "out of view")
        if self._checks.are_pressing or end.error is not None:
            self._checks.ask()
            self._watch.read_now()

    def _traced_backward_failed(self, event: events.TracedBackwardFailed) -> None:
        if IN_PLACE in str(event.error):
            wording.report_unwatched(Reporter(self._watch), "traced")

    def _step_end(self, _: events.StepEnd) -> None:
        self._checks.ask()
        if self._watch.can_use_tensors():
            self._ledger.age()
