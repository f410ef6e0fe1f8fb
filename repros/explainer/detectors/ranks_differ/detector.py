"""Take each replica's checksums round each step and at the end, and post them for its neighbours."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from repros.base.text import listed
from repros.explainer.detectors.ranks_differ import checksums, wording
from repros.explainer.detectors.ranks_differ.judge import Judge
from repros.explainer.detectors.ranks_differ.passes import Passes
from repros.explainer.detectors.ranks_differ.replica import Cause, Look, Replica
from repros.explainer.detectors.ranks_differ.traffic import Traffic
from repros.explainer.detectors.ranks_differ.twins import Twins
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    RankExchange,
    Site,
    Watch,
    WeakMap,
    changes_to,
    ddp_models_with,
    entry_into,
    events,
    flow_mark,
    group_of,
    groups,
    has_joined,
    hook_of,
    in_backward,
    names_of,
    parameters_in,
    parameters_of,
    version_of,
)


def _gradients(parameters: Sequence[Tensor]) -> list[object]:
    """It changes when a backward reaches them."""
    return [(id(grad), version_of(grad)) for each in parameters if (grad := each.grad) is not None]


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._lock = watch, threading.RLock()
        self._exchange: RankExchange | None = None
        self._begin()
        watch.follow()
        on = watch.on
        on(events.TensorMade, self._made)
        on(events.WorldStart, self._world_start)
        on(events.WorldEnd, lambda event: self._leave(event.failed))
        on(events.Collective, self._collective)
        on(events.DdpBuilt, lambda event: self._adopt(event.ddp, watch.here()))
        on(events.DdpForward, self._ddp_forward)
        on(events.BackwardStart, self._backward_start)
        on(events.BackwardEnd, self._backward_end)
        on(events.OptimizerStepped, self._stepped)
        on(events.StepEnd, self._step_end)
        on(events.Closed, self._closed)

    def _begin(self) -> None:
        self._judges: list[Judge] = []
        self._names: Counter[str] = Counter()
        self._traffic = Traffic()
        self._optimizers: WeakMap[Any, int] = WeakMap()  # the steps of each
        self._passes: Passes | None = None
        self._twins: dict[int, Twins] = {}  # by the other rank
        self._has_told_of_twins = False

    @property
    def _replicas(self) -> list[Replica]:
        return [each.replica for each in self._judges if not each.replica.is_settled]

    def _world_start(self, world: events.WorldStart) -> None:
        if world.size > 1 and self._exchange is None:
            self._exchange = self._watch.exchange("parameters", world, self._each_turn)
            self._passes = Passes(self._watch, self._peers_outside_ddp, partial(self._compare, post=True))

    def _peers_outside_ddp(self) -> set[int]:
        """The neighbours in each group that no DDP model spans, as in tensor parallelism."""
        if (exchange := self._exchange) is None or not exchange.is_open or self._has_told_of_twins:
            return set()
        rank, covered = exchange.world.rank, {rank for each in self._judges for rank in each.replica.ranks}
        if len(covered) == exchange.world.size:
            return set()
        peers = set().union(*(exchange.neighbours(each.ranks) for each in groups() if rank in each.ranks)) - covered
        self._twins = {peer: self._twins.get(peer) or Twins(rank, peer) for peer in peers}
        return peers

    def _collective(self, collective: events.Collective) -> None:
        """The neighbours wait for this rank now. Later they may share no collective, and be gone before its step."""
        ranks = collective.group.ranks  # of a new group, this rank may be no member
        if (exchange := self._exchange) and exchange.is_open and len(ranks) > 1 and exchange.world.rank in ranks:
            self._traffic.add(collective, in_backward=bool(self._watch.running_backwards))
            for rank in exchange.neighbours(ranks):
                exchange.look_for(rank)

    def _adopt(self, ddp: Any, built: Site | None) -> Replica | None:
        known = next((each.replica for each in self._judges if each.replica.ddp() is ddp), None)
        if known or (exchange := self._exchange) is None or (group := group_of(ddp)) is None or len(group.ranks) < 2:
            return known
        kind = f"{group.name}/{type(ddp.module).__name__}"
        self._names[kind] += 1
        replica = Replica(ddp, f"{kind}/{self._names[kind]}", group.ranks, built)
        judge = Judge(self._watch, replica, exchange.world.rank, exchange.neighbours(group.ranks))
        with self._lock:
            dead = [each for each in self._judges if each.replica.ddp() is None]
            for each in dead[:-1]:  # the other ranks may still be busy with the latest
                each.conclude({}, self._traffic.totals, has_failed=False)
            self._judges = [*(each for each in self._judges if each not in dead[:-1]), judge]
        return replica

    def _ddp_forward(self, event: events.DdpForward) -> None:
        if (replica := self._adopt(event.ddp, None)) is None or not torch.is_grad_enabled():
            return
        replica.is_settled |= event.error is not None  # it left gradients unaveraged, and has said so itself
        if replica.has_synced and replica.passes:  # so that a rank that never steps is looked at too
            self._end_step(replica)
        if event.ddp.require_backward_grad_sync:
            replica.has_synced, replica.last_forward = True, flow_mark()
            replica.unsynced, replica.by_grad, replica.passes = None, None, 0
        else:
            replica.unsynced, replica.passes = Cause("unsynced", self._watch.here()), 0

    def _made(self, event: events.TensorMade) -> None:
        made, context = event.record, event.record.context
        if not self._judges or not context or context.in_ddp or not (context.has_grad or context.reentrant):
            return
        read = {each.parameter for each in made.parents}
        for replica in self._replicas:
            ddp = replica.ddp()
            is_open = ddp is not None and not replica.unsynced and not replica.has_synced
            if is_open and read & replica.reduced and not in_backward():
                site, is_outside = entry_into(ddp)
                replica.unsynced = replica.bypass = Cause("unwrapped" if is_outside else "bypassed", site)

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is not None or not self._judges or not self._watch.can_use_tensors():
            return
        start.attached[self] = watched = []
        for replica in self._replicas:
            replica.by_grad = replica.by_grad if start.accumulates else start.site
            named = replica.parameters() if replica.has_synced or not replica.current else {}
            if replica.has_synced:
                reduced = [each for each in named.values() if id(each) in replica.reduced]
                watched.append((replica, reduced, _gradients(reduced)))
            if (ddp := replica.ddp()) is not None and not replica.current and (group := group_of(ddp)):
                self._begin_step(replica, ddp, named, group, start.site)

    def _begin_step(
        self, replica: Replica, ddp: Any, named: dict[str, Tensor], group: events.Group, backward: Site | None
    ) -> None:
        readable = {name: each for name, each in named.items() if checksums.takes(each)}
        if others := [name for name, each in named.items() if name not in readable and each.requires_grad]:
            self._watch.note(wording.UNREADABLE.format(listed(others)))
        if group.issued is None:
            self._watch.note(wording.UNCOUNTED)
        elif readable:
            layout, wrapping = replica.layout_of(readable), replica.wrapping
            with self._lock:
                step = replica.begin(group.issued, self._traffic.totals, Reporter(self._watch), backward, layout)
            replica.hook, replica.has_joined = replica.hook or hook_of(ddp), has_joined(ddp)
            if wrapping.changes or replica.reduced != set(layout.ids) - layout.frozen:
                step.changes = changes_to(ddp)
            self._take(step.looks["before"], list(readable.values()), step.number)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        for replica, reduced, gradients in end.start.attached.pop(self, ()):
            if _gradients(reduced) != gradients:
                replica.passes += 1
                if replica.passes == 2 and not replica.unsynced:
                    replica.second_backward = end.start.site

    def _take(self, look: Look, parameters: Sequence[Tensor], turn: int | None) -> None:
        self._watch.read_later(checksums.of(parameters, turn), partial(self._read, look))

    def _read(self, look: Look, numbers: list[float]) -> None:
        look.sums = checksums.packed(numbers)

    def _stepped(self, event: events.OptimizerStepped) -> None:
        if (exchange := self._exchange) is None or not exchange.is_open:
            return
        parameters = parameters_of(event.optimizer)
        for replica in self._replicas:
            replica.was_stepped |= not replica.reduced.isdisjoint(map(id, parameters))
        steps = self._optimizers.put(event.optimizer, (self._optimizers.get(event.optimizer) or 0) + 1)
        if steps == 1 and not exchange.world.is_new and (loose := self._outside_ddp(parameters)):
            for ddp in ddp_models_with(set(map(id, loose))):  # it is older than the block, and has not been called
                self._adopt(ddp, None)
        if self._judges and not steps & (steps - 1) and (loose := self._outside_ddp(parameters)):  # ever more rarely
            free = ["a parameter in no module" for each in loose[:1] if isinstance(each, torch.nn.Parameter)]
            if names := names_of(set(map(id, loose))) or free:
                self._watch.note(wording.OUTSIDE.format(listed(names)))

    def _outside_ddp(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        models = [ddp for each in self._judges if (ddp := each.replica.ddp()) is not None]
        held = {id(each) for ddp in models for _, each in parameters_in(ddp)}
        return [each for each in parameters if each.grad is not None and id(each) not in held]

    def _step_end(self, _: events.StepEnd) -> None:
        for replica in self._replicas:
            if (step := replica.current) and (parameters := self._as_laid_out(replica)):
                step.stepped_at, step.cause = self._watch.here(), self._cause(replica, parameters)
                step.looks["after"] = Look(self._traffic.totals)
                self._take(step.looks["after"], parameters, step.number + 1)  # in the turn of the next look
            self._end_step(replica)
            replica.has_synced &= not replica.passes  # in a GAN, its backward may come after another model's step
            replica.unsynced, replica.was_stepped = None, False
        if self._judges:
            self._watch.read_later([], lambda _: self._compare(post=True))

    def _as_laid_out(self, replica: Replica) -> list[Tensor]:
        """The parameters of its latest step, or none if they cannot be looked at any more."""
        layout, named = replica.steps[-1].layout, replica.parameters()
        found = [named[name] for name in layout.names if name in named and checksums.takes(named[name])]
        return found if list(map(id, found)) == layout.ids and self._watch.can_use_tensors() else []

    def _cause(self, replica: Replica, parameters: Sequence[Tensor]) -> Cause | None:
        is_trained = replica.was_stepped or not Reporter(self._watch).has_optimizer
        if replica.has_synced and replica.passes:
            return Cause("last", replica.unsynced.site) if replica.unsynced else None
        if replica.has_synced:
            return Cause("grad", replica.by_grad) if replica.by_grad and is_trained else None
        if replica.unsynced or not is_trained or all(each.grad is None for each in parameters):
            return replica.unsynced
        if replica.bypass.site is None and replica.looks_left:
            replica.looks_left -= 1
            self._watch.watch_closely()
        return replica.bypass

    def _end_step(self, replica: Replica) -> None:
        if step := replica.current:
            replica.current = None
            self._watch.read_later([], lambda _: replica.end(step))

    def _each_turn(self) -> None:
        """A rank on another machine is heard from late."""
        exchange = self._exchange
        if exchange and not all(map(exchange.is_near, self._peers())):
            self._compare()

    def _compare(self, post: bool = False, ends: dict[str, Any] | None = None) -> None:
        with self._lock:
            if (exchange := self._exchange) is None or not exchange.is_open:
                return
            kept = self._passes.kept if self._passes else []
            if post:
                steps = {each.replica.name: each.replica.page() for each in self._judges}
                exchange.post({"steps": steps, "passes": [each.page() for each, _ in kept], "ends": ends})
            pages = {rank: exchange.read(rank) for rank in self._peers()}
            for judge in self._judges:
                for each in judge.comparisons:
                    judge.review(
                        each, pages[each.peer]["steps"].get(judge.replica.name, {}) if pages[each.peer] else {}
                    )
            for peer, twins in self._twins.items():
                twins.advance(kept, page["passes"] if (page := pages.get(peer)) else [])
            self._tell_of_twins(is_last=False)

    def _tell_of_twins(self, is_last: bool) -> None:
        if (passes := self._passes) and not self._has_told_of_twins:
            self._has_told_of_twins = any(each.tell(passes.partners, is_last) for each in self._twins.values())
        if is_last and (names := next((each.unaveraged for each in self._twins.values() if each.unaveraged), None)):
            self._watch.note(wording.UNAVERAGED.format(listed(names)))

    def _peers(self) -> set[int]:
        return {each.peer for judge in self._judges for each in judge.comparisons} | self._twins.keys()

    def _last_look(self, replica: Replica) -> Look | None:
        """If the model has been freed, the look after its last step stands in, unless it may have changed since."""
        last, totals = replica.steps[-1], self._traffic.totals
        if parameters := self._as_laid_out(replica):
            self._take(look := Look(totals), parameters, None)
            return look
        after = last.looks.get("after")
        written = totals.reduced + totals.copied - after.traffic.reduced - after.traffic.copied if after else 0
        return after if written < min(last.layout.sizes) else None

    def _closed(self, event: events.Closed) -> None:
        if event.is_last:
            for judge in self._judges:
                judge.is_cut_short = event.is_cut_short
            self._leave(event.has_failed)

    def _leave(self, has_failed: bool) -> None:
        if (exchange := self._exchange) is None or not exchange.is_open:
            return
        replicas = [each for each in self._replicas if each.steps]
        if self._passes:
            self._passes.close()
            if not has_failed:
                self._passes.end_pass()
        if not has_failed or all(each.is_cpu for replica in replicas for each in replica.parameters().values()):
            for replica in replicas:  # a read from a device that hangs would keep the job from ending
                self._end_step(replica)
                replica.last_look = self._last_look(replica)
            self._watch.read_now()
        self._compare(post=True, ends={each.name: each.last_page() for each in replicas})
        undecided = {each.peer for judge in self._judges for each in judge.comparisons if each.drift}
        exchange.wait_for(undecided | exchange.far(self._peers()), lambda page: page["ends"] is not None)
        self._compare()
        with self._lock:
            pages = {rank: exchange.read(rank) for rank in self._peers()}
            for judge in self._judges:
                judge.conclude(pages, self._traffic.totals, has_failed)
            self._tell_of_twins(is_last=True)
        for rank in exchange.far(self._peers()) if exchange.is_cut_off else ():
            if not pages[rank] or pages[rank]["ends"] is None:
                self._watch.note(wording.CUT_OFF.format(rank))
        for rank in exchange.never_found(each.ranks for each in replicas):
            self._watch.note(wording.UNWATCHED.format(rank))
        exchange.close()
        self._exchange = None
        self._begin()
