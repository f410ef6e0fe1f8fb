"""The releases of torch on which a case's fault shows as it does. A test holds these to what the cases declare."""

from __future__ import annotations

from dataclasses import dataclass

from repros.base.versions import within


@dataclass(frozen=True, kw_only=True)
class Releases:
    """From `since` up to, but not in, `before`."""

    since: str | None = None
    before: str | None = None
    changed_in: str
    change: str


RANGES = {
    "poseguider-batchnorm": [
        Releases(
            before="2.12",
            changed_in="2.12",
            change="This raises before torch 2.12. From 2.12 DDP still rewrites the buffer, and nothing is raised. "
            "That does no harm to BatchNorm in training mode. If backward reads the buffer and the ranks' values "
            "differ, the gradient is then wrong.",
        ),
        Releases(since="2.12", changed_in="2.12", change="This is silent since torch 2.12. Earlier releases raise."),
    ],
    "autocast-cache": [
        Releases(before="2.11", changed_in="2.11", change="This happens before torch 2.11, which fixes it.")
    ],
    "checkpoint-cache-grows": [
        Releases(
            since="2.1",
            changed_in="2.1",
            change="A checkpoint makes this check since torch 2.1. Earlier releases have the same fault, with another "
            "error or none.",
        )
    ],
}


def releases_of(case: str | None) -> Releases | None:
    """The range that holds this torch. Ask only for a finding that has the case's very mechanism."""
    import torch

    return next(
        (each for each in RANGES.get(case or "", ()) if within(torch.__version__, each.since, each.before)), None
    )
