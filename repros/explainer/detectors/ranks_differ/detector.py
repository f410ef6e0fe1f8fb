"""Take each replica's checksums round each step, and compare them with its neighbours'."""

from __future__ import annotations

import dataclasses
import json
import threading
from functools import partial
from typing import Any

import torch

from repros.base.text import listed
from repros.explainer.detectors.ranks_differ import checksums
from repros.explainer.detectors.ranks_differ.replica import Replica, Step
from repros.explainer.detectors.ranks_differ.wording import CAUSES, RanksDiffer
from repros.explainer.places import place
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    RankExchange,
    Site,
    Watch,
    entry_into,
    events,
    flow_mark,
    group_of,
    has_own_hook,
    in_backward,
    is_joined,
    named_parameters,
)

_PATIENCE = 20  # steps apart before a warning, so that a long job does not hear of it only at its end
_UNWATCHED = "Rank {} was not watched in the same steps, so its parameters were not compared."


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._lock = watch, threading.RLock()
        self._exchange: RankExchange | None = None
        self._replicas: list[Replica] = []
        self._seen = 0
        self._held: dict[Replica, tuple[Step, RanksDiffer]] = {}
        self._flow, on = watch.follow(), watch.on
        on(events.TensorMade, self._made)
        on(events.WorldStart, self._world_start)
        on(events.WorldEnd, self._leave)
        on(events.Collective, self._collective)
        on(events.DdpBuilt, self._ddp_built)
        on(events.DdpForward, self._ddp_forward)
        on(events.BackwardStart, self._backward_start)
        on(events.StepEnd, self._step_end)
        on(events.Closed, lambda event: self._leave(event) if event.is_last else None)

    def _world_start(self, world: events.WorldStart) -> None:
        if world.size > 1 and self._exchange is None:
            self._exchange = self._watch.exchange("parameters", world, self._each_turn)

    def _collective(self, collective: events.Collective) -> None:
        """The neighbours wait for this rank now. Later they may share no collective, and be gone before its step."""
        if (exchange := self._exchange) and exchange.is_open:
            for rank in exchange.neighbours(collective.group.ranks):
                exchange.look_for(rank)

    def _adopt(self, ddp: Any, built: Site | None) -> Replica | None:
        group = group_of(ddp)
        if self._exchange is None or group is None or len(group.ranks) < 2:
            return None
        self._seen += 1
        replica = Replica(ddp, f"{group.name}/{type(ddp.module).__name__}/{self._seen}", group.ranks, built)
        self._replicas = [*(each for each in self._replicas if each.ddp() is not None), replica]
        return replica

    def _ddp_built(self, event: events.DdpBuilt) -> None:
        self._adopt(event.ddp, self._watch.here())

    def _ddp_forward(self, event: events.DdpForward) -> None:
        known = next((each for each in self._replicas if each.ddp() is event.ddp), None)
        replica = known or self._adopt(event.ddp, None)
        if replica and torch.is_grad_enabled():
            replica.is_settled |= is_joined(event.ddp)
            if event.ddp.require_backward_grad_sync:
                replica.has_synced, replica.passes, replica.last_forward = True, 0, flow_mark()
            else:
                replica.unsynced = "unsynced", self._watch.here()

    def _made(self, event: events.TensorMade) -> None:
        made, context = event.record, event.record.context
        if not self._replicas or not context or context.in_ddp or not (context.has_grad or context.reentrant):
            return
        read = {each.parameter for each in made.parents}
        for replica in self._replicas:
            ddp = replica.ddp()
            if ddp is not None and not replica.unsynced and read & replica.reduced and not in_backward():
                replica.unsynced = "bypassed", entry_into(ddp.module)

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is not None or not start.accumulates or not self._replicas or not self._watch.can_use_tensors():
            return
        for replica in self._replicas:
            replica.passes += 1
            if replica.passes == 2 and replica.has_synced:
                replica.second_backward = start.site
            ddp = replica.ddp()
            group = group_of(ddp) if ddp is not None and not replica.current and not replica.is_settled else None
            if group and group.issued is not None and (parameters := replica.parameters()):
                with self._lock:
                    step = replica.begin(group.issued, Reporter(self._watch), start.site, parameters)
                self._watch.read_later(checksums.of(parameters), partial(self._read, step, "before"))

    def _step_end(self, _: events.StepEnd) -> None:
        for replica in self._replicas:
            step, parameters = replica.current, replica.parameters() if replica.current else []
            if step and list(map(id, parameters)) == step.parameters and self._watch.can_use_tensors():
                if not replica.has_synced and any(each.grad is not None for each in parameters):
                    step.cause = replica.unsynced
                    if step.cause is None and replica.looks_left:
                        replica.looks_left -= 1
                        self._watch.watch_closely()
                if not replica.reduced.issuperset(step.parameters):
                    step.cause = step.cause or ("added", None)
                self._watch.read_later(checksums.of(parameters), partial(self._read, step, "after"))
            replica.current, replica.has_synced, replica.unsynced = None, False, None
        if self._replicas:
            self._watch.read_later([], lambda _: self._compare(post=True))

    def _read(self, step: Step, when: str, numbers: list[float]) -> None:
        with self._lock:
            step.sums[when] = json.dumps(numbers)

    def _each_turn(self) -> None:
        """A rank on another machine is heard from late."""
        exchange = self._exchange
        if exchange and any(
            not exchange.is_near(rank) for each in self._replicas for rank in exchange.neighbours(each.ranks)
        ):
            self._compare()

    def _compare(self, post: bool = False) -> None:
        with self._lock:
            if (exchange := self._exchange) is None or not exchange.is_open:
                return
            if post:
                exchange.post({each.name: each.page() for each in self._replicas})
            for replica in self._replicas:
                if replica.steps and not replica.is_settled:
                    for rank in exchange.neighbours(replica.ranks):
                        replica.compare(rank, (exchange.read(rank) or {}).get(replica.name, {}))
                    if replica in self._held:
                        self._review(replica, *self._held[replica])
                    else:
                        self._judge(replica, exchange.world.rank)

    def _review(self, replica: Replica, step: Step, finding: RanksDiffer) -> None:
        """A finding that is held back in case this is local SGD."""
        if replica.has_agreed_since(step):
            replica.is_settled = True
            del self._held[replica]
            self._watch.set_pending(replica, False)
        elif not finding.is_warning and replica.steps[-1].number == step.number + _PATIENCE:
            step.reporter.report(dataclasses.replace(finding, is_warning=True))

    def _judge(self, replica: Replica, rank: int) -> None:
        ddp, apart = replica.ddp(), replica.first_apart()
        if ddp is None or apart is None:
            return
        step, differing = apart
        why, site = step.cause or ("unknown", None)
        known = named_parameters()
        if why == "added" and replica.reduced.intersection(differing):
            why = "unknown"
        elif why == "added":
            site = next((known[key].added for key in differing if key in known), None)
        if why != "added" and has_own_hook(ddp):
            replica.is_settled = True
            return
        if why == "unknown" and (checkpoint := self._shared_checkpoint(replica, differing[0])):
            why, site = "checkpoint", checkpoint
        elif why == "unknown" and replica.second_backward:
            why, site = "passes", replica.second_backward
        role, cause, advice = CAUSES[why]
        parameters = [known[key].name for key in differing if key in known]
        when = "already before" if step.differing["before"] else "after"
        finding = RanksDiffer(
            silent=True,
            is_warning=why == "unsynced",
            at=[(role, place(site)), ("backward", place(step.backward)), ("wrapped", place(replica.built))],
            parameters=parameters,
            ranks=sorted([rank, step.peer]),
            model=replica.name,
            cause=f"They differ {when} this step, in {listed(parameters) or 'some parameters'}. {cause}",
            advice=advice,
            case="replicas-part",
        )
        if why in ("unsynced", "bypassed"):  # local SGD looks the same, until it averages
            self._held[replica] = step, finding
            self._watch.set_pending(replica, True)
        else:
            replica.is_settled = True
            step.reporter.report(finding)

    def _shared_checkpoint(self, replica: Replica, parameter: int) -> Site | None:
        """A reentrant one in the latest forward, if the parameter was used apart from it too."""
        uses = self._flow.uses({parameter}, replica.last_forward)
        contexts = [each.context for each in uses if each.context and each.context.in_ddp]
        users = dict.fromkeys(each.reentrant for each in contexts if each.reentrant or each.has_grad)
        return next((each.site for each in users if each), None) if len(users) > 1 else None

    def _leave(self, _: object) -> None:
        if (exchange := self._exchange) is None or not exchange.is_open:
            return
        exchange.sync()
        self._compare()
        for replica, (step, finding) in self._held.items():
            step.reporter.report(finding)
            self._watch.set_pending(replica, False)
        for rank in exchange.never_found(each.ranks for each in self._replicas if each.steps):
            self._watch.note(_UNWATCHED.format(rank))
        exchange.close()
        self._exchange, self._replicas, self._held, self._seen = None, [], {}, 0
