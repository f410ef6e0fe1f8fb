"""Call each operator of PyTorch's OpInfo database, and then fail."""

import contextlib
import itertools

import torch
from torch.testing._internal.common_methods_invocations import op_db

for operator, dtype in itertools.product(op_db, (torch.float32, torch.complex64, torch.int64)):
    with contextlib.suppress(Exception):
        has_gradient = operator.supports_autograd and dtype != torch.int64
        for sample in itertools.islice(operator.sample_inputs("cpu", dtype, requires_grad=has_gradient), 2):
            operator(sample.input, *sample.args, **sample.kwargs)
torch.ones(2) @ torch.ones(3)
