"""NaN and inf."""

import math

import torch
from torch import nn

from tests.explainer.advice.rows import X, advised, gradient, learn
from tests.explainer.marks import Descent


@advised("non-finite", stable="Use a stable form if there is one, such as log_softmax or logsumexp", harmful={
    "clamp": "by a clamp, which passes no gradient beyond its limit",
    "hidden": "nan_to_num",
    "skipped": "skipping such steps, would only hide it",
})  # fmt: skip
@gradient
def log_of_a_softmax(layer, how):
    scores = layer(X) + X.new_tensor([0, 800, 0])
    if how in ("stable", "reference"):
        return -scores.log_softmax(1)[:, 0].mean()
    loss = -scores.softmax(1).clamp(min=1e-9 if how == "clamp" else 0).log()[:, 0].mean()
    return {"hidden": loss.nan_to_num(), "skipped": 0 * scores.sum()}.get(how, loss)


@advised("non-finite", epsilon="Otherwise keep its input in range by an epsilon", clamp="by a clamp")
@gradient
def mean_of_an_empty_selection(layer, how):
    chosen = X.new_tensor([[1, 1, 0]]).expand(4, 3)
    totals, counts = (layer(X).sin() * chosen).sum(0), chosen.sum(0)
    if how == "reference":
        return totals[:2].sum() / 4
    return (totals / {"epsilon": counts + 1e-9, "clamp": counts.clamp(min=1)}.get(how, counts)).sum()


@advised("non-finite", lower="If the input grows each step, lower the learning rate")
def divergence(how):
    weight, x, y = torch.zeros(3, requires_grad=True), torch.eye(3) * 2, torch.ones(3)
    if how == "reference":
        return torch.linalg.solve(x, y)
    optimizer = Descent([weight])
    for _ in range(12):
        learn(optimizer, (x @ weight - y).square().sum() * (10 if how == "lower" else 1e6))  # its rate is fixed
    return weight.detach()


@advised(
    "non-finite",
    guard="Keep this operation's input away from where its derivative is undefined",
    harmful={"masked": "Guard the input: a mask on the result does not reach the gradient"},
)
@gradient
def distances_with_a_zero_diagonal(layer, how):
    squares = (layer(X)[:, None] - layer(X)).square().sum(2)
    roots = (squares.clamp(min=1e-30) if how == "guard" else squares).sqrt()
    return (torch.where(squares > 0, roots, 0) if how == "masked" else roots).sum()


@advised(
    "non-finite",
    zeroed="Mask with torch.finfo(dtype).min, and zero the result of any row that is wholly masked",
    harmful={"spread": "softmax spreads such a row over what was to be hidden"},
)
@gradient
def a_row_of_padding(layer, how):
    scores, hidden = layer(X), torch.ones(4, 3, dtype=torch.bool).triu()
    if how == "reference":
        return sum(scores[at, :at].softmax(0) @ scores[at, :at] for at in range(1, 4))
    weights = scores.masked_fill(hidden, -math.inf if how == "fault" else torch.finfo(X.dtype).min).softmax(1)
    return ((weights.masked_fill(hidden.all(1, keepdim=True), 0) if how == "zeroed" else weights) * scores).sum()


@advised(
    "non-finite",
    tolerance=0.02,
    float32="Run it in float32 or bfloat16",
    bfloat16="Run it in float32 or bfloat16",
    first="if its result is scaled down afterwards, scale its input instead",
)
@gradient
def scores_that_overflow(layer, how):
    dtype = {"reference": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16}.get(how, torch.float16)
    queries = (layer(X) * 1000).to(dtype)
    return (queries / 1000 * queries if how == "first" else queries * queries / 1000).double().sum()


@advised("non-finite", mended="Check the data", filled="fill any tensor that comes from torch.empty")
@gradient
def bad_data(layer, how):
    data = X.new_tensor([0, math.nan if how in ("fault", "filled") else 0, 0])
    return (layer(X) + (data.zero_() if how == "filled" else data)).sin().sum()


LOADED = [nn.Parameter(X.new_tensor([0, each, 0])) for each in (0, math.nan)]


@advised("non-finite", mended="Check how it is initialised or loaded")
@gradient
def bad_weights(layer, how):
    layer.bias = LOADED[how == "fault"]
    return layer(X).sin().sum()


@advised(
    "non-finite",
    dropped="Pass drop_last=True if it is a last batch",
    term="If it is a selection, leave out that term of the loss",
)
@gradient
def spread_of_one_sample(layer, how):
    if how == "reference":
        return layer(X[:3])[:, 0].std()
    batches = torch.utils.data.DataLoader(X, 3, drop_last=how == "dropped")
    return sum(layer(x)[:, 0].std() for x in batches if how != "term" or len(x) > 1)
