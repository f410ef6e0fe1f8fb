"""UniFormerV2 drops the class token, rearranges the other tokens into a video, runs `dpe`, a depthwise
Conv3d, over it, and assigns the sum back into the tokens. The rearranging needs no copy, so the
convolution saves a view of the very tensor that the assignment overwrites.

The thread suspected the PyTorch or CUDA version, but every release fails. What hides the fault is a
cast: when autocast has to convert the tokens for the convolution, it is the copy that gets saved.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import (
    BF16,
    COMPILED,
    FP16,
    FULL,
    FULL_FSDP,
    FULL_REENTRANT,
    NON_REENTRANT,
    PLAIN,
    Case,
    Fails,
    Overwritten,
    Package,
    Raises,
    Setup,
    WrongValues,
    control,
    failure,
    fix,
)
from repros.harness.run import LOSS_SCALE, Run

VIDEO = {"small": (2, 16, 3, 4, 4), "reported": (4, 768, 8, 14, 14)}  # N, C, T, H, W
CLIP = 0.01  # low enough to bind
Mix = Callable[[nn.Conv3d, Tensor], Tensor]


def as_video(patches: Tensor) -> Tensor:
    area, n, t, c = patches.shape
    side = round(area**0.5)
    return patches.permute(1, 3, 2, 0).reshape(n, c, t, side, side)  # a view


def as_patches(video: Tensor) -> Tensor:
    return video.flatten(3).permute(3, 0, 2, 1)


def assign(dpe: nn.Conv3d, tokens: Tensor) -> Tensor:
    position = dpe(as_video(tokens[1:]))  # SAVED: a view of tokens
    tokens[1:] = tokens[1:] + as_patches(position)  # FAULT: overwrites it
    return tokens


def clone_then_assign(dpe: nn.Conv3d, tokens: Tensor) -> Tensor:
    position = dpe(as_video(tokens[1:]).clone())
    tokens[1:] = tokens[1:] + as_patches(position)
    return tokens


def rebuild(dpe: nn.Conv3d, tokens: Tensor) -> Tensor:
    position = dpe(as_video(tokens[1:]))
    return torch.cat([tokens[:1], tokens[1:] + as_patches(position)])


def add_padded(dpe: nn.Conv3d, tokens: Tensor) -> Tensor:
    """The reference, which shares no step with either fix."""
    position = dpe(as_video(tokens[1:]).contiguous())
    return tokens + F.pad(as_patches(position), (0, 0, 0, 0, 0, 0, 1, 0))


def add_with_spoiled_input(dpe: nn.Conv3d, tokens: Tensor) -> Tensor:
    """The right values, but the weight's gradient is taken at the overwritten tokens."""
    convolve = partial(F.conv3d, padding=1, groups=dpe.groups)
    video = as_video(tokens[1:])
    position = convolve(video, dpe.weight.detach(), dpe.bias)
    spoiled = convolve((video + position).detach(), dpe.weight)
    return torch.cat([tokens[:1], tokens[1:] + as_patches(position + (spoiled - spoiled.detach()))])


class Backbone(nn.Module):
    def __init__(self, run: Run, mix: Mix, checkpointed: str = "mlp", fp32_tokens: bool = False) -> None:
        super().__init__()
        self.checkpoint, self.mix = run.checkpoint, mix
        self.checkpointed, self.fp32_tokens = checkpointed, fp32_tokens
        width = VIDEO[run.setup.size][1]
        self.embed, self.norm = nn.Linear(3, width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))
        self.dpe = nn.Conv3d(width, width, 3, padding=1, groups=width)
        self.head = nn.Linear(width, 4)

    def block(self, tokens: Tensor) -> Tensor:
        tokens = tokens + (self.checkpoint(self.mlp, tokens) if self.checkpointed == "mlp" else self.mlp(tokens))
        return self.mix(self.dpe, tokens)

    def forward(self, pixels: Tensor) -> Tensor:
        embedded = self.embed(pixels)
        tokens = self.norm(embedded.to(self.norm.weight.dtype))
        if not self.fp32_tokens:  # as upstream's norm does; CUDA's autocast would leave them in float32
            tokens = tokens.to(embedded.dtype)
        if self.checkpointed == "block and head":
            return self.checkpoint(lambda x: self.head(self.block(x)), tokens)
        return self.head(self.checkpoint(self.block, tokens) if self.checkpointed == "block" else self.block(tokens))


def losses(run: Run, model: nn.Module) -> Iterator[Tensor]:
    n, _, t, h, w = VIDEO[run.setup.size]
    for pixels in run.batches(1 + h * w, n, t, 3):
        with run.autocast():
            loss = model(pixels).float().square().mean()
        yield loss


def train(run: Run, mix: Mix = assign, **options: Any) -> None:
    for loss in losses(run, run.prepare(Backbone(run, mix, **options))):
        run.backward(loss)
    run.step()


def train_with_timm(run: Run, mix: Mix = assign) -> None:
    from timm.utils import NativeScaler

    model = run.prepare(Backbone(run, mix))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = NativeScaler(device=run.device.type)
    if not scaler.state_dict():
        raise RuntimeError("NativeScaler turned itself off")
    scaler.load_state_dict({**scaler.state_dict(), "scale": LOSS_SCALE})
    for loss in losses(run, model):
        loss.register_hook(lambda gradient: run.note(loss_scale=gradient.item()))
        scaler(loss, optimizer, clip_grad=CLIP, parameters=model.parameters(), create_graph=False)


def scaled_and_clipped(run: Run) -> None:
    for loss in losses(run, run.prepare(Backbone(run, add_padded))):
        run.note(loss_scale=LOSS_SCALE)
        run.backward(loss)
    run.step(clip=CLIP)


RAISES = [
    Fails(Overwritten(shape, version=1, expected=0, node="AsStrided"), where={"size": size}, finding="overwritten")
    for size, shape in VIDEO.items()
]
FAILS_TO_COMPILE = [
    Fails(
        Raises("BackendCompilerFailed", f"{list(shape)}], which is output 0 of"),
        where={"size": size},
        finding="overwritten",
        blames=False,
    )
    for size, shape in VIDEO.items()
]
SILENT = WrongValues(partial(train, mix=add_with_spoiled_input))
TIMM = Package("timm", since="1.0.12", module="timm.utils")  # earlier, NativeScaler takes no device

CASE = Case(
    "uniformer-dpe",
    "A slice assignment overwrites the view that a Conv3d saved",
    report="https://github.com/OpenGVLab/UniFormerV2/issues/4",
    reference=partial(train, mix=add_padded),
    well_conditioned=True,
    compare_buffers=True,
    clues=["ConvolutionBackward", "timm"],
    tell="the tensor is a view, such as AsStrided, of something that a slice assignment changes later",
    frequency=2,
    variants=[
        failure(
            "reported",
            "The tokens are updated in place after dpe saved them.",
            train,
            [PLAIN, FP16, BF16, FULL, FULL_REENTRANT, FULL_FSDP],
            RAISES,
        ),
        failure(
            "native-scaler",
            "The same through timm's NativeScaler with gradient clipping, as in the report's traceback.",
            train_with_timm,
            [FP16, FULL],
            RAISES,
            reference=scaled_and_clipped,
            needs=[TIMM],
        ),
        failure(
            "silent-in-checkpoint",
            "Inside a non-reentrant checkpoint, with a layer after it, dpe's gradient is wrong in silence.",
            partial(train, checkpointed="block and head"),
            [NON_REENTRANT, FULL],
            [Fails(SILENT, finding="overwritten")],
        ),
        failure(
            "compiled",
            "torch.compile meets the error as it traces, in the forward. There a checkpoint does not silence it.",
            partial(train, checkpointed="block and head"),
            [COMPILED, Setup(checkpoint="non-reentrant", compile="aot_eager")],
            FAILS_TO_COMPILE,
            needs=[Package("torch", since="2.3")],  # earlier, Dynamo itself fails on a checkpoint
        ),
        fix(
            "clone",
            "Upstream's fix: give dpe a clone. Training is unchanged, for one more copy of the tokens.",
            partial(train, mix=clone_then_assign),
            [PLAIN, BF16, FULL, FULL_REENTRANT, FULL_FSDP, COMPILED],
        ),
        fix(
            "out-of-place",
            "Rebuild the tokens with torch.cat. Training is unchanged, and the caller's tokens stay intact.",
            partial(train, mix=rebuild),
            [PLAIN, FULL],
        ),
        fix(
            "native-scaler-clone",
            "The clone through NativeScaler, with the loss really scaled and the gradients clipped.",
            partial(train_with_timm, mix=clone_then_assign),
            [FP16, FULL],
            reference=scaled_and_clipped,
            needs=[TIMM],
        ),
        control(
            "fp32-tokens",
            "float32 tokens under autocast hide the fault: the convolution saves the cast's copy.",
            partial(train, fp32_tokens=True),
            [FP16],
            reference=partial(train, mix=add_padded, fp32_tokens=True),
        ),
        control(
            "last-in-checkpoint",
            "Last in a non-reentrant checkpoint it is clean, because recomputation stops before the write.",
            partial(train, checkpointed="block"),
            [NON_REENTRANT, FULL],
            [Fails(SILENT, before="2.1", finding="overwritten")],
        ),
    ],
)
