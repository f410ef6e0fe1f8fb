"""What is said of a NaN or inf."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from repros.explainer.detectors.non_finite.origins import Input, Origin
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, names_of, place

_MOST_INPUTS = 6
_STATISTICS = "aten.std", "aten.var", "aten.mean"
_NOT_HIDDEN = "nan_to_num, or skipping such steps, would only hide it."


@dataclass(frozen=True, kw_only=True)
class NonFinite(Finding):
    kind = "non-finite"
    headline = "a NaN or inf got into training"
    detail_labels = (("inputs_text", "inputs"),)

    step: int
    inputs: list[dict[str, Any]]  # of the operator that made it
    inputs_text: str

    def identity(self) -> tuple[object, ...]:
        """It reaches every rank in one step, though only one may see where it came from."""
        return self.kind, self.step


def _account(origin: Origin) -> tuple[str, str]:
    made, what = origin.made, "a NaN" if origin.is_nan else "an inf"
    if made.op is None and made.parameter is not None:
        name = next(iter(names_of({made.parameter})), "A leaf")
        return f"{name} already held {what} when this line read it.", "Check how it is initialised or loaded."
    if made.op is None:
        cause = f"This line read a tensor that already held {what}: data, or memory that no operator was seen to fill."
        return cause, "Check the data, and fill any tensor that comes from torch.empty."
    if origin.mask:
        cause = f"{made.op} made a NaN from the inf of a mask, as when a whole row is masked or inf is multiplied by 0."
        return cause, (
            "Mask with torch.finfo(dtype).min, and zero the result of any row that is wholly masked: softmax spreads "
            "such a row over what was to be hidden."
        )
    if made.op.startswith(_STATISTICS) and origin.inputs and math.prod(origin.inputs[0].shape) <= 1:
        cause = f"{made.op} made {what}, as it was given too few elements."
        return (
            cause,
            "Pass drop_last=True if it is a last batch. If it is a selection, leave out that term of the loss.",
        )
    cause = f"{made.op} made {what} from finite values, in {str(origin.dtype).removeprefix('torch.')}."
    if origin.is_gradient:
        advice = (
            "Keep this operation's input away from where its derivative is undefined, such as 0 for sqrt, log or a "
            "divisor. Guard the input: a mask on the result does not reach the gradient."
        )
        return f"In backward, {cause}", advice
    if origin.dtype is torch.float16 and not origin.is_nan:
        return (
            f"{cause} That ends at 65504.",
            "Run it in float32 or bfloat16, or, if its result is scaled down afterwards, scale its input instead.",
        )
    return cause, (
        "Use a stable form if there is one, such as log_softmax or logsumexp. Otherwise keep its input in range by an "
        "epsilon, or by a clamp, which passes no gradient beyond its limit. If the input grows each step, lower the "
        "learning rate."
    )


def _described(given: Input) -> str:
    if given.dtype is None:
        return str(given.shape)
    span = (
        f"all {given.low:.4g}" if repr(given.low) == repr(given.high) else f"from {given.low:.4g} to {given.high:.4g}"
    )
    return f"{str(given.dtype).removeprefix('torch.')} {given.shape}, {span}"


def _as_json(given: Input) -> dict[str, Any]:
    """JSON has no NaN or inf."""
    bounds = {"min": given.low, "max": given.high}
    own = {name: each if each is None or math.isfinite(each) else str(each) for name, each in bounds.items()}
    return {"shape": given.shape, "dtype": given.dtype and str(given.dtype).removeprefix("torch."), **own}


def _case(origin: Origin) -> str | None:
    if origin.made.op is None or origin.mask:
        return None
    if origin.is_gradient:
        return "sqrt-of-zero"
    return "fp16-attention-overflow" if origin.dtype is torch.float16 and not origin.is_nan else None


def is_known(origin: Origin | None) -> bool:
    """A gradient that no node made came from another rank, or from a hook."""
    return origin is not None and origin.made.site is not None


def finding(
    reporter: Reporter,
    harm: str,
    origin: Origin | None,
    backward: Site | None,
    *,
    is_warning: bool,
    silent: bool,
    passing: bool,
) -> NonFinite:
    at = []
    if origin and is_known(origin):
        cause, advice = _account(origin)
        others = {"made": origin.made, "became NaN": origin.turned, "mask": origin.mask}
        at = [(role, place(made.site, made.op)) for role, made in others.items() if made]
    elif origin:
        cause = "It came with a gradient, from no line that can be named: from another rank, a hook or compiled code."
        advice = "Look at the other ranks, or run it without torch.compile."
    else:
        cause, advice = "The operator that made it was not seen.", reporter.closely_advice
    inputs = origin.inputs[:_MOST_INPUTS] if origin and at else []
    return NonFinite(
        inputs=list(map(_as_json, inputs)),
        inputs_text="; ".join(map(_described, inputs)),
        silent=silent,
        passing=passing,
        is_warning=is_warning,
        step=reporter.step,
        at=[*at, ("backward", place(backward))],
        cause=f"{cause} {harm}",
        advice=f"{advice} {_NOT_HIDDEN}" if at else advice,
        case=_case(origin) if origin and at else None,
    )
