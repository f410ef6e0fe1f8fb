"""Flux2 computes its modulation once, splits it into (shift, scale, gate), and passes that tuple to every
checkpointed block. Reentrant checkpointing detaches only the tensors that are direct arguments. Those in
the tuple stay attached, so the last block's inner backward runs through the shared modulation and frees
it, and the next block finds it gone.

diffusers 0.37 passes one tensor and splits it inside each block.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
    Setup,
    control,
    failure,
    fix,
)
from repros.harness.run import Run

WIDTH = 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, modulation: tuple[Tensor, ...]) -> Tensor:
        shift, scale, gate = modulation
        update = self.mlp(x * (1 + scale) + shift)
        return x + gate * update


class TupleTransformer(nn.Module):
    def __init__(self, run: Run, depth: int) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.embed, self.modulation = nn.Linear(4, WIDTH), nn.Linear(4, 3 * WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, latents: Tensor, time: Tensor) -> Tensor:
        x = self.embed(latents)
        modulation = self.modulation(F.silu(time)).chunk(3, dim=-1)
        for block in self.blocks:
            x = self.checkpoint(block, x, modulation)  # FAULT: tensors in a tuple are not detached
        return x


class SplitInside(TupleTransformer):
    def forward(self, latents: Tensor, time: Tensor) -> Tensor:
        x = self.embed(latents)
        modulation = self.modulation(F.silu(time))
        for block in self.blocks:
            x = self.checkpoint(lambda x, whole, block=block: block(x, whole.chunk(3, dim=-1)), x, modulation)
        return x


def train(run: Run, build: type[TupleTransformer] = TupleTransformer, depth: int = 2, frozen: bool = False) -> None:
    transformer = build(run, depth)
    transformer.modulation.requires_grad_(not frozen)
    model = run.prepare(transformer, units=transformer.blocks)
    for batch in run.batches(2, 7, 4):
        with run.autocast():
            loss = model(batch[:, 1:], batch[:, :1]).float().square().mean()
        run.backward(loss)
    run.step()


def train_diffusers(run: Run, default_checkpoint: bool = False) -> None:
    from diffusers import Flux2Transformer2DModel

    def checkpoint(block: nn.Module, *args: object) -> object:
        return run.checkpoint(block, *args)  # FAULT: diffusers 0.36 puts tuples in args

    transformer = Flux2Transformer2DModel(
        patch_size=1,
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=[4, 4, 4, 4],
    )
    if run.setup.checkpoint != "none":
        transformer.enable_gradient_checkpointing(None if default_checkpoint else checkpoint)
    model = run.prepare(transformer, units=[*transformer.transformer_blocks, *transformer.single_transformer_blocks])
    for batch in run.batches(2, 6, 36):
        positions = torch.arange(6).to(batch)[:, None].expand(6, 4)
        time = batch[:, 0, 0].sigmoid()
        with run.autocast():
            (sample,) = model(
                hidden_states=batch[..., :4],
                encoder_hidden_states=batch[..., 4:],
                timestep=time,
                guidance=time,
                img_ids=positions,
                txt_ids=positions,
                return_dict=False,
            )
        run.backward(sample.float().square().mean())
    run.step()


FREED = Raises("RuntimeError", "Trying to backward through the graph a second time")
BF16_REENTRANT = Setup("bfloat16", checkpoint="reentrant")
FSDP_REENTRANT = Setup(ranks=2, fsdp=True, checkpoint="reentrant")
DIFFUSERS = Package("diffusers", since="0.36", module="diffusers.models.transformers.transformer_flux2")

CASE = Case(
    "flux2-checkpoint",
    "Tensors in a tuple slip past a reentrant checkpoint",
    report="https://github.com/huggingface/diffusers/issues/12776",
    reference=train,
    well_conditioned=True,
    compare_buffers=True,
    clues=["CheckpointFunction", "utils/checkpoint.py", "flux"],
    tell="the traceback has a backward inside torch/utils/checkpoint.py, and a block takes a tuple, list or dict",
    variants=[
        failure(
            "reported",
            "Two reentrant blocks share one tuple of modulation tensors.",
            train,
            [REENTRANT, BF16_REENTRANT, FULL_REENTRANT, FSDP_REENTRANT],
            [Fails(FREED, finding="hidden-checkpoint-input")],
        ),
        failure(
            "diffusers",
            "The real Flux2Transformer2DModel with a reentrant checkpoint function.",
            train_diffusers,
            [REENTRANT, FULL_REENTRANT],
            [Fails(FREED, package="diffusers", before="0.37", finding="hidden-checkpoint-input")],
            reference=train_diffusers,
            needs=[DIFFUSERS],
        ),
        fix(
            "split-inside",
            "Upstream's fix: pass one tensor and split it inside the block. Training is unchanged.",
            partial(train, build=SplitInside),
            [REENTRANT, BF16_REENTRANT, FULL_REENTRANT, FSDP_REENTRANT],
        ),
        fix(
            "non-reentrant",
            "Pass use_reentrant=False, which keeps one graph. Training is unchanged.",
            train,
            [NON_REENTRANT, FULL],
        ),
        control(
            "diffusers-default",
            "diffusers' own checkpoint function is non-reentrant, so even 0.36 is clean with it.",
            partial(train_diffusers, default_checkpoint=True),
            [NON_REENTRANT],
            reference=train_diffusers,
            needs=[DIFFUSERS],
        ),
        control(
            "compiled",
            "torch.compile hides it: it traces the checkpoint into one graph, with no backward inside.",
            train,
            [Setup(checkpoint="reentrant", compile="aot_eager")],
            needs=[Package("torch", since="2.3")],  # earlier, Dynamo itself fails on a checkpoint
        ),
        control("no-checkpoint", "The same tuples with no checkpoint.", train, [PLAIN]),
        control(
            "one-block",
            "With one block the modulation's graph runs only once.",
            partial(train, depth=1),
            [REENTRANT],
            reference=partial(train, depth=1),
        ),
        control(
            "frozen-modulation",
            "A frozen modulation, as in LoRA training, has no graph to free.",
            partial(train, frozen=True),
            [REENTRANT],
            reference=partial(train, frozen=True),
        ),
    ],
)
