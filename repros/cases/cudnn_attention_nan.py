"""cuDNN's attention works on tiles of 128 keys. With a mask, a length that leaves half a tile, and scores far
below zero, its backward overflows on the padded tile, and every query's gradient is NaN. The forward is
right, and nothing is raised.

With keys this far from zero, a query's gradient is a small difference of large terms, which any fused
bfloat16 kernel gets some percent wrong. Under those it is therefore only required to be finite.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import BF16, Case, Fails, NonFinite, Package, control, failure, fix
from repros.harness.run import Run


def attend(backend: str, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    if backend == "by hand":
        scores = (query.float() @ key.float().transpose(2, 3) / 8).masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1) @ value.float()).bfloat16()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, backend)), torch.backends.cudnn.flags(enabled=True, deterministic=False):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=visible)  # FAULT: in cuDNN's backward


def train(run: Run, backend: str = "CUDNN_ATTENTION", tokens: int = 192, compare_query: bool = True) -> None:
    noises = run.micro_batches(run.models, 3, 2, 4, tokens, 64)
    query, key, value = (
        nn.Parameter((centre + 0.2 * noise).bfloat16()) for centre, noise in zip((4, -4, 0), noises, strict=True)
    )  # scores near -128, which softmax should not mind
    run.prepare(nn.ParameterDict({"key": key, "value": value} | ({"query": query} if compare_query else {})))
    position = torch.arange(tokens, device=run.device)
    visible = (position[:, None] >= position).expand(2, 1, tokens, tokens).contiguous()
    run.backward(attend(backend, query, key, value, visible).float().square().sum())
    if not compare_query:
        run.note(query_gradient_is_finite=query.grad is not None and bool(query.grad.isfinite().all()))
    run.step()


BY_HAND = partial(train, backend="by hand")
CHOICE = [Package("torch", since="2.3")]

CASE = Case(
    "cudnn-attention-nan",
    "cuDNN's attention gives NaN query gradients at some lengths",
    report="https://github.com/pytorch/pytorch/issues/196678",
    reference=BY_HAND,
    compare_buffers=True,
    clues=["CudnnAttentionBackward"],
    symptoms=["returned nan values in its"],
    tell="anomaly mode names ScaledDotProductCudnnAttentionBackward, and the length is 64 modulo 128",
    variants=[
        failure(
            "reported",
            "Masked attention over 192 tokens, whose scores are all near -128.",
            train,
            [BF16],
            [Fails(NonFinite("query"), seen_on="2.11.0")],
            needs=CHOICE,
            cuda_only=True,
            candidate=True,
        ),
        fix(
            "efficient-kernel",
            "Choose the memory-efficient kernel with sdpa_kernel. Training is unchanged.",
            partial(train, backend="EFFICIENT_ATTENTION", compare_query=False),
            [BF16],
            reference=partial(BY_HAND, compare_query=False),
            needs=CHOICE,
            cuda_only=True,
            candidate=True,
        ),
        fix(
            "math-kernel",
            "Choose the plain one, which holds every score in memory.",
            partial(train, backend="MATH"),
            [BF16],
            needs=[Package("torch", since="2.5")],  # from then on it computes in float32
            candidate=True,
        ),
        control(
            "whole-tiles",
            "At 256 tokens there is no padding.",
            partial(train, tokens=256, compare_query=False),
            [BF16],
            reference=partial(BY_HAND, tokens=256, compare_query=False),
            needs=CHOICE,
            cuda_only=True,
            candidate=True,
        ),
    ],
)
