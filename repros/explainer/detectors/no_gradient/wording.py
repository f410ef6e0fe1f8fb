"""What is said of a missing gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from repros.base.places import Place
from repros.base.text import listed
from repros.explainer.detectors.no_gradient.cuts import Cut
from repros.explainer.findings import Finding
from repros.explainer.releases import releases_of
from repros.watch.api import Site, place

_FOR_ITS_LOSS = "For the loss that is to train the parameters behind this cut, and for no other,"
_FREEZE = "If they are meant to stay as they are, as a teacher's are, call requires_grad_(False) on them"
_NOT_THE_FLAG = "find_unused_parameters=True would only silence DDP, and leave them untrained."
_NOT_THE_LOSS = "Setting requires_grad on the loss would only silence the error, and train nothing."
_WORDS = {  # the cause, the fix and the case
    "checkpoint": (
        "No argument of this reentrant checkpoint requires a gradient, so backward never enters it.",
        "Pass use_reentrant=False, or call requires_grad_() on its floating-point input (in transformers, "
        "enable_input_require_grads()).",
        "frozen-checkpoint-input",
    ),
    "autocast": (
        "Autocast cast the weights here, with gradients off, and its cache handed those copies out again.",
        "Call torch.clear_autocast_cache() after this block, or pass cache_enabled=False.",
        "autocast-cache",
    ),
    "no_grad": (
        "Gradients were off from here, so no history was recorded.",
        f"{_FOR_ITS_LOSS} run this part with gradients on.",
        "graph-cut",
    ),
    "detach": (
        "The values go on from here without their history.",
        f"{_FOR_ITS_LOSS} use the tensor itself, not a detached one.",
        "graph-cut",
    ),
    "rewrapped": (
        "A tensor was made anew here from another's values, without their history.",
        f"{_FOR_ITS_LOSS} use the tensor itself, and do not wrap it in Parameter or Variable.",
        None,
    ),
    "left": (
        "The values left torch here, and a tensor that is built from them has no history.",
        f"{_FOR_ITS_LOSS} keep the values as tensors: join them with torch.stack, and compute with torch's operators.",
        None,
    ),
    "grad": ("What autograd.grad returns has no history.", f"{_FOR_ITS_LOSS} pass create_graph=True.", None),
    "integer": (
        "The result here is of integers or booleans, which have no gradient.",
        f"{_FOR_ITS_LOSS} use the scores themselves, or a soft form such as softmax or sigmoid.",
        "graph-cut",
    ),
    "operator": (
        "This operator gave a result without history.",
        f"{_FOR_ITS_LOSS} use an operator that has a derivative.",
        None,
    ),
    "flat": (
        "This operator's derivative is 0 everywhere.",
        f"{_FOR_ITS_LOSS} pass the gradient straight through, as in `x + (x.round() - x).detach()`.",
        None,
    ),
}


@dataclass(frozen=True, kw_only=True)
class NoGradient(Finding):
    kind = "no-gradient"
    headline = "parameters that should train get no gradient"

    parameters: Sequence[str]

    def identity(self) -> tuple[object, ...]:
        """It may show first in silence, and then in DDP's error."""
        first = next((each for _, each in self.at if each), {})
        return self.kind, first.get("file"), first.get("line")


def starved(parameters: Sequence[str]) -> str:
    return f"No gradient reaches {listed(parameters)}." if parameters else ""


def _place(cut: Cut) -> Place | None:
    return place(cut.site, cut.made.op if cut.how in ("integer", "operator", "flat") else None)


def of_cuts(
    cuts: Sequence[Cut], parameters: Sequence[str], backward: Site | None, raised: str = "", is_warning: bool = False
) -> NoGradient:
    """`raised` says who did: "autograd" or "DDP"."""
    cause, fix, case = _WORDS[cuts[0].how]
    others = "Each other cut that is listed loses the history too." if len(cuts) > 1 else ""
    caution = {"": f"{_FREEZE}.", "autograd": _NOT_THE_LOSS, "DDP": f"{_FREEZE} before DDP is built. {_NOT_THE_FLAG}"}[
        raised
    ]
    return NoGradient(
        silent=not raised,
        is_warning=is_warning,
        at=[*(("cut", _place(cut)) for cut in cuts[:4]), ("backward", place(backward))],
        parameters=parameters,
        cause=" ".join(filter(None, [cause, others, starved(parameters)])),
        advice=f"{fix} {caution}",
        case=case,
        releases=releases_of(case),
    )


def of_bare_loss(backward: Site | None, unseen: str | None) -> NoGradient:
    """`unseen` is the advice if the step was not watched closely."""
    seen = "Nothing that it was seen to be made from requires a gradient."
    return NoGradient(
        silent=False,
        at=[("backward", place(backward))],
        parameters=[],
        cause=f"The loss has no history. {'Where it was cut was not seen.' if unseen else seen}",
        advice=f"{unseen or 'Check that the parameters to train have requires_grad set.'} {_NOT_THE_LOSS}",
    )


def of_term(cut: Cut, parameters: Sequence[str], backward: Site | None) -> NoGradient:
    cause, fix, case = _WORDS[cut.how]
    return NoGradient(
        silent=True,
        is_warning=True,
        at=[("cut", _place(cut)), ("backward", place(backward))],
        parameters=parameters,
        cause=f"{cause} That makes a term of the loss a constant, which does not train {listed(parameters)}.",
        advice=f"{fix} If the term is only to be logged, keep it out of the loss.",
        case=case,
    )


def of_idle_optimizer(step: Site | None, parameters: Sequence[str], is_frozen: bool) -> NoGradient:
    if is_frozen:
        cause, advice = "Its parameters are all frozen.", "Build it from the parameters that are to train."
    else:
        cause, advice = "The loss was not seen to use them.", "Check that it was built from the model that runs."
    return NoGradient(
        silent=True,
        at=[("step", place(step))],
        parameters=parameters,
        cause=" ".join(filter(None, ["This optimizer has never had a gradient.", starved(parameters), cause])),
        advice=advice,
    )


def of_no_backward(step: Site | None, parameters: Sequence[str]) -> NoGradient:
    return NoGradient(
        silent=True,
        at=[("step", place(step))],
        parameters=parameters,
        cause=f"The model ran and this optimizer stepped, with no backward between. {starved(parameters)}",
        advice="Call loss.backward() ahead of the step.",
    )


def _where(cut: Cut) -> str:
    return f" at {cut.site.file}:{cut.site.line}" if cut.site and cut.site.file else ""


def of_number(cut: Cut) -> str:
    """A note."""
    return (
        f"A result left torch{_where(cut)}, and a Python number was then added to the loss. If that is the same "
        "number, it trains nothing: keep it as a tensor."
    )


def of_exit(cut: Cut, parameters: Sequence[str]) -> str:
    """A note."""
    return (
        f"{starved(parameters)} What was made from them left torch{_where(cut)}, and cannot be followed from there. "
        "If it goes on to the loss, keep it as a tensor."
    )
