"""Checksum a watch's first saves, for writes that nothing else shows: a C++ extension's, or an older thread's."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.entry import Entry, Suspicion, Taint
from repros.explainer.detectors.overwritten.pending import PendingChecks
from repros.watch.api import Watch, unobserved, values

_MOST = 4_000  # tensors
_MOST_ELEMENTS = 1 << 14  # of each, or up to twice that


def _checksum(entry: Entry) -> Tensor | None:
    """Kernels keep state of their own in integers, as cuDNN's dropout does. Other processes may share memory."""
    span = entry.where()
    tensor = span.tensor() if span and span.dtype.is_floating_point and span.nbytes <= span.storage_bytes else None
    if tensor is None or not tensor.numel() or (tensor.is_cpu and tensor.is_shared()):
        return None
    return values.fingerprint(tensor.reshape(-1)[:: (tensor.numel() // _MOST_ELEMENTS) | 1])


class Audit:
    def __init__(self, watch: Watch, checks: PendingChecks) -> None:
        self._watch, self._checks = watch, checks
        self.left = _MOST

    def add(self, entries: Iterable[Entry]) -> None:
        with unobserved():
            for entry in entries:
                if self.left and not entry.storage:
                    self.left -= 1
                    entry.checksum = _checksum(entry)

    def check(self, entry: Entry, reader: str | None) -> None:
        """Only once, since a backward may use up what it reads. Once a write is seen, the ledger answers for it."""
        before, entry.checksum = entry.checksum, None
        if before is None or entry.storage or entry.span is None or not self._watch.can_use_tensors():
            return
        with unobserved():
            if (now := _checksum(entry)) is not None:
                suspicion = Suspicion(entry.site, entry.span, [(None, now != before)])
                self._checks.add(Taint((suspicion,), suspicion.is_wrong).with_doubt(wording.UNPROVED), reader)
