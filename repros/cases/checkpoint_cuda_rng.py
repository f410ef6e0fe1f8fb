"""A checkpoint keeps the random state so that its recomputation draws the same dropout mask. It always keeps
the CPU's, but a GPU's only if it finds one of that GPU's tensors among its positional arguments. Pass the
input by keyword, and backward goes by another mask than the forward used. Nothing is raised.

The report passed a list, which was mended in 2024. The keyword is another way to the same fault.
"""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from repros.harness import PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run


def dropout_block() -> nn.Sequential:
    return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5), nn.Linear(32, 8))


def train(run: Run, by_keyword: bool = True, keeps_state: bool = True) -> None:
    block = run.prepare(dropout_block())
    for batch in run.batches(16, 32):
        if by_keyword:
            output = checkpoint(block, input=batch, use_reentrant=False)  # FAULT: it sees no CUDA tensor
        else:
            output = checkpoint(block, batch, use_reentrant=False, preserve_rng_state=keeps_state)
        run.backward(output.square().mean())
    run.step()


def reference(run: Run, draws_again: bool = False) -> None:
    """If it `draws_again`, the loss has the first mask and its slope the second."""
    block = run.prepare(dropout_block())
    for batch in run.batches(16, 32):
        output = block(batch)
        again = block(batch) if draws_again else output
        run.backward((output.detach() + (again - again.detach())).square().mean())
    run.step()


ANOTHER_MASK = WrongValues(partial(reference, draws_again=True))

CASE = Case(
    "checkpoint-cuda-rng",
    "A checkpoint loses CUDA's random state, and recomputes another dropout mask",
    report="https://github.com/pytorch/pytorch/issues/121212",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "A block with dropout gets its input by keyword.",
            train,
            [PLAIN],
            [Fails(ANOTHER_MASK, where={"device": "cuda"}, seen_on="2.11.0")],
            candidate=True,
        ),
        fix("positional", "Pass the input by position.", partial(train, by_keyword=False), [PLAIN], candidate=True),
        control(
            "state-not-kept",
            "preserve_rng_state=False gives the very same wrong gradient, on any device.",
            partial(train, by_keyword=False, keeps_state=False),
            [PLAIN],
            [Fails(ANOTHER_MASK)],
            candidate=True,
        ),
    ],
)
