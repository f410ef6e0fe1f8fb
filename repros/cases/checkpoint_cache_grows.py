"""A checkpoint runs its function again in backward. An attention layer that was left appending to its
decoding cache appends again, and so attends over twice as many keys as it did in the forward.

A non-reentrant checkpoint sees the shapes change, and raises. A reentrant one compares nothing. Its cache
holds the first copy of the keys without a history, so half of their gradient is lost.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repros.harness import (
    FULL,
    FULL_REENTRANT,
    NON_REENTRANT,
    PLAIN,
    REENTRANT,
    Case,
    Fails,
    Package,
    Raises,
    WrongValues,
    control,
    failure,
    fix,
)
from repros.harness.run import Run


class Attention(nn.Module):
    def __init__(self, run: Run, cache: str) -> None:
        super().__init__()
        self.checkpoint, self.cache = run.checkpoint, cache
        self.embed, self.project = nn.Linear(4, 8), nn.Linear(8, 16)

    def attend(self, x: Tensor, past: list[Tensor] | None) -> Tensor:
        query, memory = self.project(x).chunk(2, -1)
        if past is not None:
            past.append(memory)  # FAULT: the recomputation appends again
            memory = torch.cat(past, 1)  # FAULT shows here
        if self.cache == "doubled by hand":
            memory = torch.cat([memory.detach(), memory], 1)
        return (query @ memory.transpose(1, 2)).softmax(-1) @ memory

    def forward(self, x: Tensor) -> Tensor:
        past: list[Tensor] | None = [] if self.cache in ("shared", "copied") else None
        if self.cache == "copied":
            return self.checkpoint(lambda x: self.attend(x, list(past or ())), self.embed(x))
        return self.checkpoint(partial(self.attend, past=past), self.embed(x))


def train(run: Run, cache: str = "shared") -> None:
    model = run.prepare(Attention(run, cache))
    for batch in run.batches(2, 5, 4):
        with run.autocast():
            loss = model(batch).float().square().mean()
        run.backward(loss)
    run.step()


def train_llama(run: Run, use_cache: bool = True) -> None:
    """transformers turns the cache off under its own checkpointing, but cannot know of anyone else's."""
    from transformers import LlamaConfig, LlamaModel

    def checkpointed(forward: Any, hidden: Tensor, **options: Any) -> Any:
        return run.checkpoint(partial(forward, **options), hidden)  # FAULT: the options hold the cache

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = LlamaModel(LlamaConfig(vocab_size=32, attn_implementation="eager", **sizes))
    for layer in llama.layers:
        layer.forward = partial(checkpointed, layer.forward)
    model = run.prepare(llama)
    for batch in run.batches(2, 6, 16):
        words = (10 * batch[..., 0]).long() % 32
        with run.autocast():
            hidden = model(words, torch.ones_like(words), use_cache=use_cache).last_hidden_state
        run.backward((hidden.float() - batch).square().mean())
    run.step()


OTHER_SHAPES = Raises("CheckpointError", "Recomputed values for the following tensors have different metadata")
INVALID_GRADIENT = Raises("RuntimeError", "got [2, 5, 10] but expected shape compatible with [2, 5, 5]")
MASK_TOO_SHORT = Raises(
    "RuntimeError", "tensor a (12) must match the size of tensor b (6) at non-singleton dimension 3"
)
TRANSFORMERS = Package("transformers", since="4.48", module="transformers.models.llama.modeling_llama")
UNCACHED_LLAMA = partial(train_llama, use_cache=False)

CASE = Case(
    "checkpoint-cache-grows",
    "A key cache grows again when its checkpoint recomputes",
    report="https://github.com/huggingface/transformers/issues/28056",
    reference=partial(train, cache="off"),
    well_conditioned=True,
    compare_buffers=True,
    clues=["past_key_value", "use_cache", "cache_utils"],
    symptoms=[
        "A different number of tensors was saved during the original forward and recomputation",
        "trying to save more tensors during recomputation than during the original forward",
        ("must match the size of tensor b", "torch/utils/checkpoint.py", "backward"),
    ],
    tell="the checkpointed code changes something outside itself; with a cache, a recomputed length has doubled",
    frequency=3,
    variants=[
        failure(
            "reported",
            "A checkpointed attention layer appends to the list that it is given.",
            train,
            [NON_REENTRANT, FULL],
            [Fails(OTHER_SHAPES, since="2.1", finding="recompute-differs"), Fails(INVALID_GRADIENT, before="2.1")],
        ),
        failure(
            "silent-reentrant",
            "A reentrant checkpoint is silent. Its output is the same both times.",
            train,
            [REENTRANT, FULL_REENTRANT],
            [Fails(WrongValues(partial(train, cache="doubled by hand")), finding="recompute-differs")],
        ),
        failure(
            "transformers",
            "A real LlamaModel with use_cache=True, checkpointed from outside. The mask no longer fits the keys.",
            train_llama,
            [NON_REENTRANT, FULL],
            [Fails(MASK_TOO_SHORT, finding="recompute-differs")],
            reference=UNCACHED_LLAMA,
            needs=[TRANSFORMERS],
        ),
        fix(
            "no-cache",
            "Keep no cache while training. Training is unchanged.",
            partial(train, cache="off"),
            [NON_REENTRANT, FULL, FULL_REENTRANT],
        ),
        fix(
            "transformers-no-cache",
            "Pass use_cache=False. Training is unchanged.",
            UNCACHED_LLAMA,
            [NON_REENTRANT, FULL],
            reference=UNCACHED_LLAMA,
            needs=[TRANSFORMERS],
        ),
        control("no-checkpoint", "A cache that is appended to once does no harm.", train, [PLAIN]),
        control(
            "copied-cache",
            "Nor does one that each run of the function copies first.",
            partial(train, cache="copied"),
            [NON_REENTRANT],
        ),
    ],
)
