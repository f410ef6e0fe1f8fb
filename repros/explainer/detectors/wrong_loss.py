"""The loss is not the one that was meant, and PyTorch cannot know.

The *head* of a loss is the operators between the last layers and the number that backward starts from. In a closely
watched step it is read from the flow, and no value is looked at. It is wrong if:

- one value for each sample, as `[N, 1]`, is broadcast against another, as `[N]`, and all the pairs are just averaged;
- what softmax or sigmoid has made goes into one of them again, as it does inside `cross_entropy`;
- `nll_loss` or `kl_div` gets something other than log-probabilities of the classes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from repros.base.places import Place
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import TensorRecord, Watch, ancestry, events, line_that_added, nodes_from, place

Head = Sequence[TensorRecord]  # oldest first
Roles = Sequence[tuple[str, TensorRecord]]
Shape = list[int]

_LAYERS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "embedding", "_trilinear"}
_COPIES = {"", "clone", "_to_copy", "copy", "detach", "cat", "stack"}  # "" is a part, or an expanded view
_PICKS = {"index", "index_select", "gather", "masked_select", "masked_fill", "native_dropout", "clamp", "clamp_min"}
_POOLS = {"mean", "max", "amax", "avg_pool2d", "_adaptive_avg_pool2d", "max_pool2d_with_indices", "upsample_bilinear2d"}
_SUMS, _SCALES = {"add", "sub", "rsub", "neg"}, {"mul", "div"}
_BCE = "binary_cross_entropy_with_logits"
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy", _BCE}
_AVERAGES = {"mean", "sum", "nanmean", "nansum", "linalg_vector_norm", *_LOSSES}
_HINGES = {"relu", "clamp_min", "maximum", "softplus", "sigmoid", "log_sigmoid_forward", "lt", "le", "gt", "ge"}
_LOGS = {"log", "log1p", "log2", "_log_softmax", "logsumexp", "logaddexp", "log_sigmoid_forward", "softplus"}
_TAKE_LOGITS = {"_softmax", "_log_softmax", "sigmoid", "log_sigmoid_forward", "logsumexp", _BCE}
_TOP, _ONE_IN, _MOST_TOPS = 8, 7, 8  # nodes that tell losses apart, in one pass of so many, for so many new losses

_PAIRED = "so the loss pairs each sample with every other, and not with itself alone."
_TWICE = "Probabilities of shape {} go through softmax or sigmoid again, so no prediction can become confident."
_SAME_SHAPE = "Give both the same shape, as with `squeeze(-1)` on the one that has a dimension more."
_LOGITS = "Give the loss the logits, and apply softmax or sigmoid only where you need probabilities."
_LOG_SOFTMAX = "Give the loss `log_softmax` of the logits, over the dimension of the classes."


@dataclass(frozen=True, kw_only=True)
class WrongLoss(Finding):
    kind = "wrong-loss"
    headline = "the loss is not the one that was meant"

    shapes: list[Shape]  # of the inputs

    def identity(self) -> tuple[object, ...]:
        """By the first place alone, since one wrong tensor may go into several losses."""
        first: Place = next((each for _, each in self.at if each), {})
        return self.kind, first.get("file"), first.get("line")


def _name(made: TensorRecord) -> str:
    """As "add", for aten.add_.Tensor too."""
    return (made.op or "").removeprefix("aten.").partition(".")[0].rstrip("_")


def _is_layer(made: TensorRecord) -> bool:
    return made.size > 1 and _name(made) in _LAYERS


@functools.cache
def _is_pointwise(op: str | None) -> bool:
    space, name, overload = (*(op or "").split("."), "", "")[:3]
    return space == "aten" and torch.Tag.pointwise in getattr(getattr(torch.ops.aten, name), overload).tags


def _origin(made: TensorRecord, through: Collection[str] = _COPIES) -> TensorRecord:
    """What it is a view or a copy of."""
    while len(made.parents) == 1 and _name(made) in through:
        made = made.parents[0]
    return made


# All pairs.


def _operands(made: TensorRecord) -> Iterator[tuple[TensorRecord, Shape]]:
    """Each with its shape before it was expanded, as `mse_loss` expands its own."""
    for parent, shape, strides in zip(made.parents, made.shapes, made.strides, strict=False):
        own = [1 if stride == 0 else size for size, stride in itertools.zip_longest(shape, strides)]
        yield _origin(parent), own if own == list(shape) else list(itertools.dropwhile(lambda size: size == 1, own))


def _may_be_predicted(made: TensorRecord) -> bool:
    """Or else no model has had a part in it, as in the test of an operator."""
    found = ancestry([made], stop_at=_is_layer)
    has_weights = any(_is_layer(each) or (each.parameter and each.size != made.size) for each in found)
    return has_weights or any(each.is_attached and not (each.op or each.parameter) for each in found)  # made unseen


@dataclass(eq=False)
class _Broadcast:
    """An operator that pairs each element of one tensor with several of another, and the other way round."""

    made: TensorRecord
    inputs: tuple[TensorRecord, TensorRecord]
    shapes: tuple[Shape, Shape]

    @property
    def line(self) -> object:
        return (site := self.made.site) and (site.file, site.line, site.inside, site.callers, self.made.op)

    @property
    def has_like_inputs(self) -> bool:
        return len({tuple(size for size in shape if size > 1) for shape in self.shapes}) == 1

    @property
    def may_be_a_slip(self) -> bool:
        """`a[:, None] - b[None, :]` is written on purpose, and so is `a[:, None] - a`."""
        one, other = self.inputs
        is_implicit = self.has_like_inputs and len(self.shapes[0]) != len(self.shapes[1])
        is_a_suspect = is_implicit and self.made.is_float and one is not other
        return is_a_suspect and not (one.parameter or other.parameter) and any(map(_may_be_predicted, self.inputs))


def _broadcasts(head: Head) -> Iterator[_Broadcast]:
    for made in head:
        if len(made.parents) > 1 and (_name(made) in _LOSSES or _is_pointwise(made.op)):
            for (one, shape), (other, others) in itertools.combinations(_operands(made), 2):
                sizes = list(itertools.zip_longest(reversed(shape), reversed(others), fillvalue=1))
                if any(a == 1 < b for a, b in sizes) and any(b == 1 < a for a, b in sizes):
                    yield _Broadcast(made, (one, other), (shape, others))


def _is_hinge(made: TensorRecord, of_two_scores: bool) -> bool:
    """Whether it asks only which of two is the greater, as ranking and quantile losses do."""
    name = _name(made)
    is_one_pinball = name == "maximum" and all(len(each.parents) == 1 for each in made.parents)
    is_one_sided = name in _HINGES or (name == "clamp" and len(made.numbers) == 1) or (name == "exp" and of_two_scores)
    return is_one_sided and not is_one_pinball


def _averages(pairs: _Broadcast, head: Head, slips: Collection[TensorRecord]) -> list[TensorRecord] | None:
    """Where the pairs are averaged, or None if they are used as only a pairwise loss would. `slips` hold such pairs.

    The mean of all differences is the difference of the means, so there is no harm while all is `linear`.
    """
    first, of_two_scores = pairs.made, all(each.is_attached for each in pairs.inputs)
    if first.size == 1 or _name(first) == "logaddexp":
        return [first] if first.size == 1 else None
    reached, linear, averages = {first}, {first} if _name(first) in _SUMS else set(), []
    for made in head:
        if not (own := [each for each in made.parents if each in reached]):
            continue
        name, others = _name(made), [each for each in made.parents if each not in reached]
        is_scaled = name in _SCALES and len(own) == 1 and not any(each.is_attached for each in others)
        is_linear = is_scaled or name in {*_SUMS, *_COPIES, "mean", "sum"} or (name == "index" and len(others) == 1)
        was_linear = linear.issuperset(own)
        met = (shape for each, shape in _operands(made) if each not in slips and "_like" not in _name(each))
        if first.size in map(math.prod, met) or (not name and made.size < own[0].size):  # a true matrix, or a diagonal
            return None
        if own[0].size < first.size:  # a sum for each row, or a distance for each pair
            is_plain = is_linear or name == "div"
        elif was_linear:
            is_plain = not _is_hinge(made, of_two_scores)
        else:
            is_plain = name not in ("exp", "reciprocal")  # or else it is a kernel
        is_elementwise = is_linear or name in {*_LOSSES, "log_sigmoid_forward", "softplus"} or _is_pointwise(made.op)
        if made.size == 1 and not made.is_attached:  # a statistic, as for normalising
            continue
        if not is_plain or not (name in _AVERAGES if made.size == 1 else is_elementwise):
            return None
        if made.size > 1:
            reached.add(made)
            linear |= {made} if is_linear and was_linear else set()
        elif not (is_linear and was_linear):
            averages.append(made)
    return averages


def _check_pairs(broadcasts: Sequence[_Broadcast], head: Head, reporter: Reporter) -> None:
    """Only the first is told, since one wrong shape spreads to several lines."""
    suspects = [each for each in broadcasts if each.may_be_a_slip]
    slips = _descendants([each.made for each in suspects], head)
    by_line = {each.line: each for each in suspects}
    averages = {each: _averages(each, head, slips) for each in by_line.values()}
    meant = [set(each.inputs) for each in broadcasts if not each.may_be_a_slip or averages.get(each, ()) is None]
    for pairs, found in averages.items():
        if found and not any(each <= set(pairs.inputs) for each in meant) and not _has_no_target(pairs.made, head):
            first, (one, other) = pairs.made, pairs.shapes
            cause = f"Shapes {one} and {other} are broadcast to {list(torch.broadcast_shapes(one, other))}, {_PAIRED}"
            at = [("broadcast", first), ("loss", found[0]), *(("input", each) for each in pairs.inputs if each.op)]
            _tell(reporter, at, [one, other], cause, _SAME_SHAPE)
            return


def _has_no_target(pairs: TensorRecord, head: Head) -> bool:
    """Then it compares the model's own scores, as a ranking loss does."""
    met = (each for made in _descendants([pairs], head) for each in made.parents if each.size > 1)
    return _name(pairs) in _SUMS and all(each.is_attached for each in met)


def _descendants(roots: Collection[TensorRecord], head: Head) -> set[TensorRecord]:
    found = set(roots)
    for made in head if roots else ():
        if not found.isdisjoint(made.parents):
            found.add(made)
    return found


# Probabilities where logits or log-probabilities belong.


def _logits_of(made: TensorRecord) -> TensorRecord | None:
    """Its input, if it is a softmax, a sigmoid or the log of one. By hand, these have a sum with `exp` in it."""
    if (name := _name(made)) in _TAKE_LOGITS:
        return made.parents[0] if made.parents else None
    if name not in ("div", "reciprocal", "log") or not made.parents:
        return None
    power = _origin(total := _origin(made.parents[-1]), {*_COPIES, "add", "sum"})
    is_a_share = name != "div" or _origin(made.parents[0]) is power
    if power is total or _name(power) != "exp" or not power.parents or not is_a_share:
        return None
    logits = _origin(power.parents[0], {"neg"})
    return logits.parents[0] if _name(logits) == "sub" and len(logits.parents) == 2 else logits  # less their largest


def _gives_probabilities(made: TensorRecord) -> bool:
    if (name := _name(made)) == "exp":
        return any(_name(_origin(each)) == "_log_softmax" for each in made.parents)
    return name in ("_softmax", "sigmoid") or (name in ("div", "reciprocal") and _logits_of(made) is not None)


def _kept_from(made: TensorRecord) -> Sequence[TensorRecord]:
    """The parents of which it is still probabilities, if they are. Scaled up, they are logits with a bound."""
    name, parents = _name(made), [each for each in made.parents if each.is_float]
    if name in ("", "copy"):  # of a write to a slice, and the zeros round it
        return parents[:1] + [each for each in parents[1:] if each.is_attached]
    if made.numbers and name in ("mul", "div", "add"):
        number = made.numbers[0]
        is_kept = {"mul": 0 < number <= 1, "div": number >= 1, "add": abs(number) < 0.01}[name]
        return parents if is_kept else ()
    if name in ("mul", "add"):
        return [each for each in parents if _name(_origin(each, {"div"})) != "bernoulli"]  # dropout's mask
    is_mixture = name == "sum" and any(_name(each) == "mul" and len(each.parents) == 2 for each in parents)
    return parents if is_mixture or name in _COPIES or name in _PICKS or name in _POOLS else ()


def _source_of_probabilities(given: TensorRecord) -> TensorRecord | None:
    """The last softmax or sigmoid, if it holds nothing but what those have made."""
    pending, seen, sources = [given], set(), []
    while pending:
        seen.add(made := pending.pop())
        if _gives_probabilities(made):
            sources.append(made)
        elif parents := _kept_from(made):
            pending += set(parents) - seen
        else:
            return None
    return max(sources, key=lambda each: each.order)


def _is_a_gate(made: TensorRecord, head: Head) -> bool:
    """Whether it weights other results of the model, as attention does."""
    products = ([_origin(each) for each in product.parents] for product in head if _name(product) == "mul")
    others = (each for factors in products if made in factors for each in factors if each is not made)
    return any(each.is_attached and _name(each) not in _LOGS for each in others)


def _check_logits(made: TensorRecord, head: Head, reporter: Reporter) -> None:
    if (logits := _logits_of(made)) and (source := _source_of_probabilities(logits)):
        is_trained = made.is_attached or _name(source) == _name(made)  # or else it may be a weight of the samples
        is_a_maximum = (_name(made), _name(source)) == ("logsumexp", "sigmoid")  # a smooth one
        # An LSTM cell's gates are parts of one tensor that are no views, so the flow cannot tell them apart.
        is_a_gate = made.op == "aten.sigmoid_.default" or (_gives_probabilities(made) and _is_a_gate(made, head))
        if is_trained and not is_a_maximum and not is_a_gate:
            shape = list(max(made.shapes, key=math.prod))
            _tell(reporter, [("input", source), ("loss", made)], [shape], _TWICE.format(shape), _LOGITS)


def _wants_log_probabilities(made: TensorRecord, head: Head) -> tuple[TensorRecord, Shape] | None:
    """The input of an `nll_loss`, or of a `kl_div`, which runs as `xlogy(t, t) - t * input`."""
    names = [_name(each) for each in made.parents]
    if _name(made).startswith("nll_loss") and made.parents:
        start = made if _source_of_probabilities(made.parents[0]) else _origin(made.parents[0])
        later = _descendants([start], head) - {start}  # it may serve as `gather`, in a loss that is written by hand
        only_picks = any(_name(each) in _LOGS or (_name(each) == "pow" and each.size > 1) for each in later)
        is_one_less = any(_name(each) == "add" and made in each.parents and 1 in each.numbers for each in later)
        return None if only_picks or is_one_less else (made.parents[0], list(made.shapes[0]))
    if (_name(made), names) in (("sub", ["xlogy", "mul"]), ("mul", ["exp", "sub"])):  # the second is for `log_target`
        target, rest = (each.parents for each in made.parents)
        if target and len(rest) == 2 and _origin(target[0]) is _origin(rest[0]):
            return rest[1], list(made.parents[1].shapes[1])
    return None


def _fault_of(given: TensorRecord, classes: int | None) -> tuple[TensorRecord, str] | None:
    """What made it, and what it is, unless it may be log-probabilities."""
    if source := _source_of_probabilities(given):
        return source, "probabilities"
    source = _origin(given, {*_COPIES, "log", "add", "clamp"})
    if _name(source) in ("_softmax", "_log_softmax") and classes:
        shape, dim = source.shapes[0], int(source.numbers[0])
        if classes in shape and shape[dim] != classes:
            return source, f"normalised over dimension {dim} of {list(shape)}, and not over the {classes} classes"
    before = ancestry([given], stop_at=_is_layer)
    layers = [each for each in before if _is_layer(each)]
    before += [_origin(each) for layer in layers for each in layer.parents]
    may_be_logs = any(_name(each) in _LOGS or ("." in (op := each.op or "") and op[:5] != "aten.") for each in before)
    return (_origin(given), "raw scores") if layers and not may_be_logs else None


def _check_log_probabilities(made: TensorRecord, head: Head, reporter: Reporter) -> None:
    if wanted := _wants_log_probabilities(made, head):
        (given, shape), loss = wanted, "nll_loss" if _name(made).startswith("nll_loss") else "kl_div"
        if fault := _fault_of(given, shape[:2][-1] if loss == "nll_loss" else None):
            cause = f"`{loss}` takes log-probabilities, and checks nothing. Its input of shape {shape} is {fault[1]}."
            _tell(reporter, [("input", fault[0]), ("loss", made)], [shape], cause, _LOG_SOFTMAX)


def _tell(reporter: Reporter, at: Roles, shapes: list[Shape], cause: str, advice: str) -> None:
    role, site = at[0][0], at[0][1].site
    if reporter.is_new(WrongLoss, site):
        places = [(role, place(made.site, made.op)) for role, made in at]
        layer = site and site.module and site.module()
        if role == "input" and isinstance(layer, nn.Softmax | nn.Softmax2d | nn.LogSoftmax | nn.Sigmoid):
            places.append(("layer", place(line_that_added(layer))))
        case = "loss-broadcasts" if advice == _SAME_SHAPE else None
        reporter.report(WrongLoss(silent=True, at=places, shapes=shapes, cause=cause, advice=advice, case=case))


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        self._tops: set[tuple[str, ...]] = set()
        self._new_tops, self._backwards = 0, itertools.count()
        self._uneven: set[object] = set()  # lines that have broadcast unlike sizes, so like ones are by chance
        watch.on(events.BackwardStart, self._backward_start)

    def _backward_start(self, start: events.BackwardStart) -> None:
        losses = [each for each in start.roots if isinstance(each, Tensor) and each.numel() == 1]
        if start.inside is not None or not losses:
            return
        self._look_if_new(losses)
        if self._watch.is_close():
            self._judge(ancestry(filter(None, map(self._flow.of, losses)), stop_at=_is_layer))

    def _look_if_new(self, losses: Sequence[Tensor]) -> None:
        """A long job may add a term to its loss, or turn to another."""
        if self._new_tops < _MOST_TOPS and (next(self._backwards) % _ONE_IN == 0 or self._watch.is_close()):
            top = tuple(type(each).__name__ for each in itertools.islice(nodes_from(losses), _TOP))
            if top not in self._tops and len(self._tops) < 1000:
                self._tops.add(top)
                if not self._watch.is_close():
                    self._new_tops += 1
                    self._watch.watch_closely()

    def _judge(self, head: Head) -> None:
        broadcasts, reporter = list(_broadcasts(head)), Reporter(self._watch)
        self._uneven |= {each.line for each in broadcasts if not each.has_like_inputs}
        _check_pairs([each for each in broadcasts if each.line not in self._uneven], head, reporter)
        for made in head:
            _check_logits(made, head, reporter)
            _check_log_probabilities(made, head, reporter)
