"""Check one part of PyTorch's operator database, plain and under `explain`: operators.py PART PARTS"""

import gc
import itertools
import sys
import traceback
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import repros

OPERATORS = [
    each for each in op_db if each.supports_autograd and torch.float64 in each.supported_backward_dtypes("cpu")
]
SAMPLES = 3
NUMBERS = torch.float64, torch.complex128, torch.float32, torch.complex64, torch.float16, torch.bfloat16


def gradients(operator, number, reentrant):
    torch.manual_seed(0)
    samples = operator.sample_inputs("cpu", torch.float64, requires_grad=True)
    sample = next(itertools.islice(samples, number, None), None)
    if sample is None:
        return None

    def loss(scale):
        outputs = sample.output_process_fn_grad(operator(sample.input, *sample.args, **sample.kwargs))
        # Not by requires_grad, which differs between a reentrant checkpoint's two runs.
        tensors = [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
        return sum((each.to_dense().abs().sum() for each in tensors if each.dtype in NUMBERS), scale) * scale

    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    value = loss(scale) if reentrant is None else checkpoint(loss, scale, use_reentrant=reentrant)
    value.backward()
    leaves = [each for each in differentiable([sample.input, sample.args, sample.kwargs]) if each.is_leaf]
    return [value.detach(), *(each.grad for each in leaves)]


def differentiable(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.requires_grad]


def outcome(*arguments):
    try:
        return gradients(*arguments)
    except RuntimeError as error:  # a checkpoint refuses some, and must refuse them under explain too
        return type(error)


def check(operator):
    runs = [(operator, *each) for each in itertools.product(range(SAMPLES), [None, True, False])]
    plain = [outcome(*each) for each in runs]
    with repros.explain(quiet=True) as explanation:  # the first sample is watched closely
        watched = [outcome(*each) for each in runs]
    has_bad_loss = any(isinstance(each, list) and not each[0].isfinite() for each in plain)
    told = {each["kind"] for each in explanation.findings + explanation.warnings}
    assert {each["kind"] for each in explanation.findings} <= ({"non-finite"} if has_bad_loss else set()), explanation
    assert told <= {"non-finite"}, explanation
    assert told or not has_bad_loss
    assert explanation.steps > 0
    for ours, theirs in zip(watched, plain, strict=True):
        if isinstance(theirs, list):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            assert ours is theirs


warnings.simplefilter("ignore")
gc.freeze()  # or `explain` would search the whole database for each finding
part, parts = map(int, sys.argv[1:])
for operator in OPERATORS[part::parts]:
    try:
        check(operator)
    except Exception:
        print(f"FAILED {operator.formatted_name}\n{traceback.format_exc()}")
    else:
        print(f"passed {operator.formatted_name}")
