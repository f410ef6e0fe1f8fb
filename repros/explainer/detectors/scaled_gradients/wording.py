"""Whether a limit was meant for scaled gradients, and what is said if not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, place

# A limit that is this share of the scale has been multiplied by it: if the job has asked for the scale, and if not.
_SCALED_IF_KNOWN, _SCALED = 1e-3, 0.1
_UNSCALE = "Clip once, after the step's last backward, and call scaler.unscale_(optimizer) just before that."
_NOT_IN_BACKWARD = (
    "In backward the scale is always on. Multiply the limit by scaler.get_scale(), or clip the parameters' gradients "
    "after scaler.unscale_(optimizer)."
)


@dataclass(frozen=True, kw_only=True)
class ScaledGradients(Finding):
    kind = "scaled-gradients"
    headline = "gradients were clipped while GradScaler's scale was still on them"

    def identity(self) -> tuple[object, ...]:
        clip = self.at[0][1] or {}
        return self.kind, clip.get("file"), clip.get("line")


class Unscaled(NamedTuple):
    reporter: Reporter
    site: Site | None
    is_scale_known: bool


def judge(
    unscaled: Unscaled, scale: float, site: Site | None, limit: float, in_backward: bool = False, is_sure: bool = True
) -> None:
    """The gradients were cut down to `limit` at `site`."""
    is_meant = scale <= 1 or limit >= scale * (_SCALED_IF_KNOWN if unscaled.is_scale_known else _SCALED)
    if not is_meant and unscaled.reporter.is_new(ScaledGradients, site, is_sure):
        finding = ScaledGradients(
            silent=True,
            is_warning=not is_sure,
            at=[("clipped", place(site)), ("unscaled", place(unscaled.site))],
            cause=f"They were {scale:g} times their true size when they were cut down to a limit of {limit:.4g}. They "
            f"were then divided by the scale, so the limit in effect is {scale:g} times too small.",
            advice=_NOT_IN_BACKWARD if in_backward else _UNSCALE,
            case="clip-before-unscale",
        )
        unscaled.reporter.report(finding)
