"""What is said of weights that never move."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from repros.base.text import listed
from repros.explainer.detectors.not_optimized.leaves import Leaf
from repros.explainer.detectors.not_optimized.names import Name
from repros.explainer.detectors.not_optimized.optimizers import Holder, Pass
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, place

_MOST_PLACES = 3
_BUILD_LATER = (
    "Build the optimizer and any scheduler once the model has its final parameters, or, if there is no scheduler, "
    "give it the new ones with add_param_group."
)
_FREEZE = "If they are meant to stay as they are, call requires_grad_(False) on them."
_WORDS = {  # the cause and the fix
    "no step": (
        "Their optimizer has never stepped.",
        "If they are to train, call optimizer.step() right after the last backward that it is to learn from.",
    ),
    "cleared": (
        "Their gradients were cleared between each backward and its step.",
        "Move zero_grad to just ahead of the first backward that this step is to learn from.",
    ),
    "discarded": (
        "Those of {} backward passes were cleared, and nothing had read them.",
        "Step after each backward. To add up the gradients of several, call zero_grad only after the step.",
    ),
    "zeros": (
        "At every step, all the gradients of their optimizer were 0.",
        "Make the loss depend on them: look for a factor of 0, a softmax over one class, or all weights at 0.",
    ),
    "no rate": ("Their learning rate was 0 at every step.", "Give the optimizer, and its schedule, a rate above 0."),
    "too small": (
        "Their optimizer stepped, and no element changed: the updates may be lost in rounding.",
        "Keep the weights in float32, and use autocast. If they are in float32 already, raise the learning rate.",
    ),
    "replaced": (
        "No optimizer holds them. This one still holds the parameters that it was built with, which are not used.",
        _BUILD_LATER,
    ),
    "other model": (
        "No optimizer holds them. This one holds other parameters, which get no gradient.",
        "Build the optimizer and any scheduler from the model that runs, and again whenever that model is built again.",
    ),
    "copies": (
        "No optimizer holds them. This one steps other tensors, whose values never reach the model.",
        "Copy the stepped tensors into the model after each step, or build the optimizer from the model's parameters.",
    ),
    "left out": ("No optimizer holds them.", f"If they are meant to train, give them to the optimizer. {_FREEZE}"),
    "unregistered": (
        "No optimizer holds them. Their module keeps them as plain attributes, which parameters() does not give.",
        "If they are meant to train, keep layers in an nn.ModuleList or ModuleDict, and make nn.Parameter the last "
        f"thing that is done to a tensor. {_FREEZE}",
    ),
    "rebound": (
        "No optimizer holds them. This one still holds the tensor that they have taken the place of.",
        "Change the optimizer's own tensor in place, under torch.no_grad(), and make no new one.",
    ),
    "remade": (
        "They are made anew in every step, so no optimizer holds them, and nothing is learned in them.",
        "Build the layer once, in __init__, ahead of the optimizer.",
    ),
    "no update": (
        "The job has no optimizer, and nothing else wrote to them.",
        "If it is meant to train, update them in place: `p -= lr * p.grad` under no_grad, and not `p = p - ...`. "
        "Then set p.grad to None.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class NotOptimized(Finding):
    kind = "not-optimized"
    headline = "parameters get gradients, and do not train"

    parameters: list[str]


def _finding(
    how: str, parameters: list[str], at: Sequence[tuple[str, Site | None]], is_sure: bool, share: str = ""
) -> Finding:
    cause, advice = _WORDS[how]
    return NotOptimized(
        silent=True,
        is_warning=not is_sure,
        at=[(role, place(site)) for role, site in at],
        parameters=parameters,
        cause=f"The gradients go to {listed(parameters) or 'parameters that are in no module'}. {cause.format(share)}",
        advice=advice,
        case="stale-optimizer" if how in ("replaced", "other model") else None,
    )


def _in_order(names: Iterable[Name | None]) -> list[str]:
    return [each.text for each in sorted(filter(None, names), key=lambda name: name.order)]


def of_optimizer(how: str, holder: Holder, still: Sequence[Leaf], is_sure: bool) -> None:
    assert holder.first_gradient is not None
    if (how, is_sure) in holder.told:
        return
    holder.told.add((how, is_sure))
    reporter, backward, _ = holder.first_gradient
    names = [holder.names.get(each.key) for each in still] or list(holder.names.values())
    at = [("cleared", holder.cleared if how == "cleared" else None), ("step", holder.step), ("backward", backward)]
    reporter.report(_finding(how, _in_order(names), [*at, ("built", holder.built)], is_sure))


def of_left_out(how: str, holder: Holder | None, leaves: Sequence[Leaf], is_sure: bool) -> None:
    if how == "replaced":
        role, sites = how, [each.replaced.site for each in leaves if each.replaced]
    else:
        role, sites = "made", [each.made or (each.name and each.name.added) or each.origin for each in leaves]
    lines = [(role, site) for site in {each[:2]: each for each in sites if each}.values()][:_MOST_PLACES]
    own = [("step", holder.step), ("built", holder.built)] if holder else [("backward", leaves[0].backward)]
    if how in ("left out", "unregistered"):
        own.reverse()
    at = [*lines, *own] if how in ("replaced", "remade", "unregistered") else [*own, *lines]
    names = sorted(filter(None, (each.attribute for each in leaves))) or _in_order(each.name for each in leaves)
    leaves[0].reporter.report(_finding(how, names, at, is_sure))


def of_rebound(reporter: Reporter, holder: Holder, made: Site | None, backward: Site | None) -> None:
    at = [("replaced", made), ("step", holder.step), ("built", holder.built), ("backward", backward)]
    reporter.report(_finding("rebound", [], at, is_sure=True))


def of_discards(holder: Holder, first: Pass, cleared: Site, share: str) -> None:
    at = [("cleared", cleared), ("step", holder.step), ("backward", first.site)]
    first.reporter.report(_finding("discarded", _in_order(holder.names.values()), at, False, share))
