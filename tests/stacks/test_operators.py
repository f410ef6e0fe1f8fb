"""Every differentiable operator in PyTorch's own database gives the same gradients under `explain`, and no alarm."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import repros

OPERATORS = [
    each for each in op_db if each.supports_autograd and torch.float64 in each.supported_backward_dtypes("cpu")
]
SAMPLES = 3


def gradients(operator, number, reentrant):
    torch.manual_seed(0)
    samples = operator.sample_inputs("cpu", torch.float64, requires_grad=True)
    sample = next(itertools.islice(samples, number, None), None)
    if sample is None:
        return None

    def loss(scale):
        outputs = sample.output_process_fn_grad(operator(sample.input, *sample.args, **sample.kwargs))
        return sum((each.to_dense().abs().sum() for each in differentiable(outputs)), scale) * scale

    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    (loss(scale) if reentrant is None else checkpoint(loss, scale, use_reentrant=reentrant)).backward()
    return [each.grad for each in differentiable([sample.input, sample.args, sample.kwargs]) if each.is_leaf]


def differentiable(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.requires_grad]


def outcome(*arguments):
    try:
        return gradients(*arguments)
    except RuntimeError as error:  # a checkpoint refuses some, and must refuse them under explain too
        return type(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.formatted_name)
def test_an_operator(operator):
    runs = [(operator, *each) for each in itertools.product(range(SAMPLES), [None, True, False])]
    plain = [outcome(*each) for each in runs]
    with repros.explain(quiet=True) as explanation:
        watched = [outcome(*each) for each in runs]
    assert explanation.findings == []
    assert explanation.steps > 0
    for ours, theirs in zip(watched, plain, strict=True):
        if isinstance(theirs, list):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            assert ours is theirs
