"""Decide what a drift means, and when to say so."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from repros.base.text import listed
from repros.explainer.detectors.ranks_differ.comparison import Comparison, Drift
from repros.explainer.detectors.ranks_differ.replica import Cause, Replica
from repros.explainer.detectors.ranks_differ.traffic import Totals
from repros.explainer.detectors.ranks_differ.wording import CAUSES, UNLIKE, UNWATCHED, RanksDiffer
from repros.watch.api import Site, Watch, place

_PATIENCE = 100  # steps apart before a warning, so that a long job does not hear of it only at its end


class Judge:
    """For one replica."""

    def __init__(self, watch: Watch, replica: Replica, rank: int, peers: set[int]) -> None:
        self._watch, self._flow, self.replica, self._rank = watch, watch.follow(), replica, rank
        self.comparisons = [Comparison(peer) for peer in sorted(peers)]
        self._described: dict[Drift, tuple[str, RanksDiffer]] = {}  # each drift that is held back
        self._warned: set[Drift] = set()
        self.is_cut_short = False  # so local SGD may not have come to its first average

    def review(self, comparison: Comparison, page: Mapping[str, Any]) -> None:
        comparison.advance(self.replica.steps, page)
        for drift in comparison.drifts():
            if not self.replica.is_settled and drift.lasts:
                self._consider(comparison, drift)
            if drift.is_over:
                self._described.pop(drift, None)
        self._watch.set_pending(self, not self.replica.is_settled and bool(self._described))

    def _consider(self, comparison: Comparison, drift: Drift) -> None:
        why, finding = self._description(comparison, drift)
        if not CAUSES[why].may_be_local_sgd and not (why == "unknown" and drift.parameters <= drift.outside_samples):
            self._tell(comparison, drift)
        elif why == "joined":  # Join ends by copying the parameters
            return
        elif drift.is_over:
            if not drift.was_averaged and why != "unknown":  # a copy throws the other ranks' work away
                self._tell(comparison, drift)
        elif drift.length >= max(_PATIENCE, 2 * comparison.period) and drift not in self._warned:
            self._warned = {drift}
            if not finding.is_warning:
                drift.first.reporter.report(dataclasses.replace(finding, is_warning=True))

    def conclude(self, pages: Mapping[int, Any], traffic: Totals, has_failed: bool) -> None:
        """A neighbour that has not left yet will judge for itself, with this rank's last page."""
        replica = self.replica
        for comparison in self.comparisons:
            page = pages.get(comparison.peer) or {"steps": {}, "ends": None}
            has_stepped = replica.steps or page["steps"].get(replica.name)
            if comparison.done >= 0:
                self._conclude(comparison, (page["ends"] or {}).get(replica.name), traffic, has_failed)
            elif has_stepped and page["ends"] is not None and not replica.is_settled and not has_failed:
                self._watch.note(UNWATCHED.format(comparison.peer))
            if comparison.is_unlike:
                self._watch.note(UNLIKE.format(replica.kind))
        self._watch.set_pending(self, False)

    def _conclude(self, comparison: Comparison, theirs: Any, traffic: Totals, has_failed: bool) -> None:
        replica, last, ours = self.replica, self.replica.steps[-1], self.replica.last_page()
        if ours and theirs and replica.last_look and not (has_failed and ours["trained"] != theirs["trained"]):
            comparison.conclude(last, replica.last_look, ours, theirs)
            self.review(comparison, {})
            unseen = 0
        else:  # the ranks may have averaged since they were last compared
            unseen = traffic.reduced - comparison.traffic.reduced
            unseen += traffic.copied - comparison.traffic.copied if replica.has_joined else 0
        drift = comparison.drift
        if drift and not replica.is_settled and unseen < drift.first.layout.size_of(drift.parameters):
            why, _ = self._description(comparison, drift)
            is_overdue = drift.length >= 2 * comparison.period  # local SGD may end between two averages
            if is_overdue if CAUSES[why].may_be_local_sgd else drift.lasts:
                self._tell(comparison, drift)

    def _tell(self, comparison: Comparison, drift: Drift) -> None:
        why, finding = self._described.pop(drift)
        if self.is_cut_short and CAUSES[why].may_be_local_sgd:
            finding = dataclasses.replace(finding, is_warning=True)
        drift.first.reporter.report(finding)
        if why == "frozen":  # the others still count
            comparison.excused |= drift.parameters
            comparison.drift = None
        elif not finding.is_warning:
            self.replica.is_settled = True

    def _description(self, comparison: Comparison, drift: Drift) -> tuple[str, RanksDiffer]:
        if drift not in self._described or drift.length <= 1:
            why, site = self._cause(drift)
            words, step = CAUSES[why], drift.first
            parameters = step.layout.paths_of(drift.parameters)
            when = "already before" if drift.was_there_before else "after"
            at = [(words.role, site), ("backward", step.backward), ("wrapped", self.replica.built)]
            self._described[drift] = (
                why,
                RanksDiffer(
                    silent=True,
                    is_warning=words.is_warning,
                    at=[(role, place(each)) for role, each in at],
                    parameters=parameters,
                    ranks=sorted([self._rank, comparison.peer]),
                    model=self.replica.name,
                    cause=f"They differ {when} this step, in {listed(parameters) or 'some parameters'}. {words.cause}",
                    advice=words.advice,
                    case="replicas-part",
                ),
            )
        return self._described[drift]

    def _cause(self, drift: Drift) -> Cause:
        replica, step = self.replica, drift.first
        trained = drift.parameters - step.layout.frozen
        found = [step.changes.get(key) for key in step.layout.ids if key in trained]
        if not found and not drift.parameters & replica.reduced:
            return Cause("frozen", None)
        if found and all(found) and (change := found[0]):
            return Cause(*change)
        if drift.cause:
            return drift.cause
        if checkpoint := self._shared_checkpoint(drift.parameters):
            return Cause("checkpoint", checkpoint)
        if replica.second_backward:
            return Cause("passes", replica.second_backward)
        hook, hooked_at = replica.hook, replica.wrapping.hooked_at
        if hook == "post_localSGD_hook":
            return Cause("local", None)
        if hooked_at or (hook and not replica.built):
            return Cause("hook", hooked_at)
        return Cause("joined" if replica.has_joined else "unknown", None)

    def _shared_checkpoint(self, parameters: set[int]) -> Site | None:
        """A reentrant one in the latest forward, if the first parameter was used apart from it too."""
        first = next((key for key in self.replica.steps[-1].layout.ids if key in parameters), None)
        uses = self._flow.uses({first}, self.replica.last_forward) if first else []
        contexts = [each.context for each in uses if each.context and each.context.in_ddp]
        users = dict.fromkeys(each.reentrant for each in contexts if each.reentrant or each.has_grad)
        return next((each.site for each in users if each), None) if len(users) > 1 else None
