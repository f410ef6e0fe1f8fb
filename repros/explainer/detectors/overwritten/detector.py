"""Connect the watch's events to the ledger, and judge each read."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from torch import Tensor

from repros.base.messages import IN_PLACE
from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.captures import Captures
from repros.explainer.detectors.overwritten.entry import Circumstances, Entry, Suspicion, Taint
from repros.explainer.detectors.overwritten.history import WriteRecord
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.explainer.detectors.overwritten.pending import PendingChecks
from repros.explainer.detectors.overwritten.recomputation import Recomputation
from repros.explainer.detectors.overwritten.replay import Replay
from repros.explainer.detectors.overwritten.storage import Storage
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Flag,
    Span,
    Watch,
    current_node_name,
    events,
    in_backward,
    is_custom_function,
    key_of,
    nodes_from,
    number_of,
    parts_of,
    unobserved,
    values,
    was_made_since,
)


class _PerThread(threading.local):
    replay: Replay | None = None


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
        self._stale_reads = 0
        self._last_backward = 0  # the nodes that are older than it have lower numbers
        on = watch.on
        on(events.Save, self._save)
        on(events.Write, self._ledger.writing)
        on(events.AddressTaken, self._ledger.exposed)
        on(events.StorageShrunk, self._ledger.released)
        on(events.Gathered, self._ledger.gathered)
        on(events.FlaggedRead, self._read)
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
        for checkpoint in save.checkpoints:
            recomputation = checkpoint.attached.get(self)
            if recomputation and recomputation.is_followed:
                entries = self._ledger.entries(saved)
                if entries and not entries[0].unread:
                    recomputation.saved(entries[0], save.tensor)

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
            if entry.storage or entry.taint or entry.shard:
                self._judge(read, entry, at, replay)

    def _judge(self, read: events.Read, entry: Entry, at: int, replay: Replay | None) -> None:
        is_suspect = self._ledger.is_suspect(entry)
        if not (is_suspect or entry.taint) or not in_backward() or not self._watch.can_use_tensors():
            return
        if entry.taint and not _is_written_again(entry, entry.taint):
            self._checks.add(entry.taint, "read again by the recomputation")
        parts = parts_of(read.tensor)
        if not is_suspect or at >= len(parts) or entry.span is None:
            return
        with unobserved():
            now = parts[at] if entry.kept is not None else entry.span.tensor()
            suspicion = None if now is None else self._ledger.suspicion(entry, now)
            if now is None or suspicion is None:
                return
            # A hook that copied has the old values, and is safe.
            gets_these = None if Span(parts[at]).place == Span(now).place else ~values.differs(now, parts[at])
        suspicion = suspicion._replace(circumstances=self._circumstances(entry, suspicion.changes[0][0]))
        hear = partial(self._add_check, read.saved.site, current_node_name(), gets_these)
        if replay and entry.history and entry.history.before is not None and not suspicion.shard and len(parts) == 1:
            replay.checks.append((read.saved, entry.history, suspicion, hear))
        else:
            hear(suspicion)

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

    def _add_check(self, site: Any, reader: str | None, gets_these: Flag | None, suspicion: Suspicion) -> None:
        is_wrong = suspicion.is_wrong if gets_these is None else gets_these
        self._checks.add(Taint((suspicion._replace(site=site),), is_wrong), reader)

    def _report_stale(self, read: events.Read, entries: list[Entry]) -> None:
        self._stale_reads += 1
        blamed = (each.storage.versions.blame(each) if isinstance(each.storage, Storage) else None for each in entries)
        write, reader = next(filter(None, blamed), None), current_node_name()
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
        elif self in attached and attached[self].begin():
            self._watch.in_checkpoint(start, attached[self].in_recomputation)

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        if recomputation := end.checkpoint.attached.get(self):
            if end.recomputing:
                backward = self._watch.backward
                recomputation.end(keeps_graph=backward is None or backward.keeps_graph)
            else:
                recomputation.captures.forward_ended()

    def _backward_start(self, start: events.BackwardStart) -> None:
        """Hook the nodes that hold a copied tensor now: the engine keeps a node's inputs only if it had a hook."""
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
