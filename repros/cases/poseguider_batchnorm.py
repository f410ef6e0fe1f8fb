"""DDP broadcasts rank 0's buffers before every forward. A second forward ahead of the backward therefore
rewrites the running statistics that BatchNorm saved in the first, and the version check fails.

The reporter's script is not public, so the second forward is inferred, but the numbers fit: DDP's
constructor brings each buffer to version 1, the first forward to 2 and the second to 3.

From torch 2.12 the broadcast keeps the version counters. That is harmless for BatchNorm, whose
training-mode backward ignores the statistics. For a buffer that backward does read, and that differs
between ranks, the error has become a wrong gradient.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from repros.compat import no_buffer_sync
from repros.harness import (
    FSDP,
    FULL,
    FULL_FSDP,
    FULL_REENTRANT,
    ONE_RANK,
    PLAIN,
    TWO_RANKS,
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
from repros.harness.run import Run

VIEWS = (2, 2, 3, 32, 32)  # two views of a batch of images


class PoseGuider(nn.Module):
    def __init__(self, run: Run, act: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.stages = nn.Sequential()
        widths = (3, 3, 16, 16, 32, 32, 64, 64, 128)
        for stage in range(1, 9):
            kernel, stride = (4, 2) if stage in (2, 4, 6) else (3, 1)
            convolution = nn.Conv2d(widths[stage - 1], widths[stage], kernel, stride, padding=1)
            self.stages.add_module(str(stage), nn.Sequential(convolution, nn.BatchNorm2d(widths[stage]), act()))
        # The original starts this at zero, which would make every gradient above it zero too.
        self.projection = nn.Conv2d(128, 4, 1)
        self.scale = nn.Parameter(torch.full((1,), 2.0))

    def forward(self, poses: Tensor) -> Tensor:
        features = self.stages(poses)  # SAVED: each BatchNorm keeps running_mean and running_var
        guidance = self.checkpoint(self.projection, features)  # FAULT, if reentrant: it accumulates for each view
        return guidance * self.scale


class CheckpointedStages(PoseGuider):
    def forward(self, poses: Tensor) -> Tensor:
        guidance = self.projection(self.checkpoint(self.stages, poses))
        return guidance * self.scale


def in_eval_mode(run: Run) -> nn.Module:
    return PoseGuider(run).eval()


def with_sync_batchnorm(run: Run) -> nn.Module:
    """With a smooth activation: its reference rounds differently, and one ReLU that flips moves a gradient by 0.6%."""
    return nn.SyncBatchNorm.convert_sync_batchnorm(PoseGuider(run, nn.SiLU))


def resnet(run: Run) -> nn.Module:
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=4)


def two_forwards(model: nn.Module, views: Tensor) -> Tensor:
    first = model(views[0])
    second = model(views[1])  # FAULT: DDP broadcasts the buffers again
    return torch.cat([first, second])


def two_augmented_views(model: nn.Module, views: Tensor) -> Tensor:
    from torchvision.transforms.functional import gaussian_blur, hflip

    return two_forwards(model, torch.stack([hflip(views[0]), gaussian_blur(views[0], [3, 3])]))


def joined_forward(model: nn.Module, views: Tensor) -> Tensor:
    return model(views.flatten(0, 1))


def first_view_only(model: nn.Module, views: Tensor) -> Tensor:
    return joined_forward(model, views[:1])


def denoising_loss(run: Run, guidance: Tensor) -> Tensor:
    """As in the report, only what follows the guider runs under autocast."""
    with run.autocast():
        mixed = guidance.flatten(1) @ guidance.flatten(1).t()
        return (mixed.float() / guidance[0].numel() - 1).square().mean()


def train(
    run: Run,
    build: Callable[[Run], nn.Module] = PoseGuider,
    forward: Callable[[nn.Module, Tensor], Tensor] = two_forwards,
    sync: bool = True,
) -> None:
    guider = build(run)
    for module in guider.modules():  # start buffers at version 0 on the CPU too, as .to("cuda") does
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())
    model = run.prepare(guider, **({} if sync else no_buffer_sync()))
    for views in run.batches(*VIEWS):
        run.backward(denoising_loss(run, forward(model, views)))
    run.step()


def statistics_over_both_views(run: Run) -> None:
    model = run.prepare(PoseGuider(run))
    for first, second in run.batches(*VIEWS):
        run.backward(denoising_loss(run, model(torch.cat([first, second]))))
    run.step()


def statistics_over_all_ranks(run: Run) -> None:
    """What SyncBatchNorm computes: each view normalised over every rank's images."""
    model = run.prepare(PoseGuider(run, nn.SiLU))
    guidance = two_forwards(model, torch.cat(list(run.batches(*VIEWS)), dim=1))
    per_rank = guidance.unflatten(0, (2, len(run.shards), -1)).unbind(1)
    run.backward(torch.stack([denoising_loss(run, each.flatten(0, 1)) for each in per_rank]).sum())
    run.step()


# The silent side: a buffer that differs between ranks, and that backward reads.


def blend(scale: Tensor | float, hidden: Tensor) -> Tensor:
    return 0.5 * scale + 0.5 * hidden.detach().float().abs().mean(0)


class RunningScale(nn.Module):
    scale: Tensor

    def __init__(self, run: Run, clone: bool = False, checkpoint_scale: bool = False) -> None:
        super().__init__()
        self.checkpoint, self.clone, self.checkpoint_scale = run.checkpoint, clone, checkpoint_scale
        self.projection = nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def rescale(self, hidden: Tensor) -> Tensor:
        self.scale = blend(self.scale, hidden)  # FAULT, if checkpointed: it runs twice
        return hidden * (self.scale.clone() if self.clone else self.scale)  # SAVED: the buffer itself

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.checkpoint(self.projection, x)
        return self.checkpoint(self.rescale, hidden) if self.checkpoint_scale else self.rescale(hidden)


def train_scale(run: Run, sync: bool = True, **options: bool) -> None:
    model = run.prepare(RunningScale(run, **options), **({} if sync else no_buffer_sync()))
    for views in run.batches(2, 3, 4):
        with run.autocast():
            loss = two_forwards(model, views).mean()
        run.backward(loss)
    run.step()


def scale_by_hand(run: Run, sync: bool = True, backward_reads: str = "its own") -> None:
    """The loss is linear in the scale, so the scale that backward reads decides the whole gradient."""
    model = RunningScale(run)
    run.prepare(model)
    broadcast = None
    for views in run.batches(2, 3, 4):
        with run.autocast():
            hidden = [model.projection(view) for view in views]
        first = blend(1.0, hidden[0])
        broadcast = first if broadcast is None or not sync else broadcast
        second = model.scale = blend(broadcast, hidden[1])
        if backward_reads == "rank 0's":
            first = broadcast
        elif backward_reads == "a recomputed one":  # each recomputation blends again, last forward first
            second = blend(second, hidden[1])
            first = model.scale = blend(second, hidden[0])
        run.backward(torch.cat([hidden[0] * first, hidden[1] * second]).mean())
    run.step()


REPORTED = Fails(Overwritten((128,), version=3, expected=2, dtype="float32"), before="2.12", finding="overwritten")
SCALE_FAILS = [
    Fails(Overwritten((4,), dtype="float32"), before="2.12", finding="overwritten"),
    Fails(WrongValues(partial(scale_by_hand, backward_reads="rank 0's")), since="2.12", finding="overwritten"),
]
BF16_TWO_RANKS = Setup("bfloat16", ranks=2)
TORCHVISION = Package("torchvision", module="torchvision")
RESNET = partial(train, build=resnet, forward=two_augmented_views)
EVAL = partial(train, build=in_eval_mode)

CASE = Case(
    "poseguider-batchnorm",
    "DDP rewrites BatchNorm's saved buffers before a second forward",
    report="https://github.com/guoqincode/Open-AnimateAnyone/issues/37",
    reference=train,
    compare_buffers=True,
    clues=["BatchNorm", "DistributedDataParallel", "torch.distributed"],
    tell="the tensor is a buffer, with no operator named, and a DDP model runs twice before one backward",
    frequency=2,
    variants=[
        failure(
            "reported",
            "PoseGuider under DDP, called twice before one backward.",
            train,
            [ONE_RANK, BF16_TWO_RANKS, FULL],
            [REPORTED],
        ),
        failure(
            "silent-buffer",
            "A running scale that backward reads: every rank's first backward gets rank 0's.",
            train_scale,
            [TWO_RANKS, FULL],
            SCALE_FAILS,
            reference=scale_by_hand,
        ),
        failure(
            "resnet",
            "torchvision's ResNet on two augmented views, as in contrastive training.",
            RESNET,
            [ONE_RANK],
            [Fails(Overwritten((512,)), before="2.12", finding="overwritten")],
            reference=RESNET,
            needs=[TORCHVISION],
        ),
        failure(
            "clone-compiled",
            "torch.compile undoes the fix that clones the scale: it drops the copy, and saves the buffer itself.",
            partial(train_scale, clone=True),
            [Setup(ranks=2, compile="aot_eager")],
            SCALE_FAILS,
            reference=scale_by_hand,
        ),
        fix(
            "no-buffer-sync",
            "Turn the broadcast off. Gradients are unchanged, but each rank keeps its own running statistics.",
            partial(train, sync=False),
            [ONE_RANK, BF16_TWO_RANKS, FULL],
        ),
        fix(
            "joined-forward",
            "Run one forward over both batches. They now share batch statistics, so the gradients change.",
            partial(train, forward=joined_forward),
            [ONE_RANK, FULL],
            reference=statistics_over_both_views,
        ),
        fix(
            "sync-batchnorm",
            "SyncBatchNorm saves no running statistics. Batch statistics span all ranks, at a collective "
            "per layer. On one rank it is plain BatchNorm and mends nothing.",
            partial(train, build=with_sync_batchnorm),
            [TWO_RANKS, FULL],
            reference=statistics_over_all_ranks,
            cuda_only=True,
        ),
        fix(
            "silent-buffer-cloned",
            "Multiply by a clone of the buffer. Training is unchanged, for the price of the copy.",
            partial(train_scale, clone=True),
            [TWO_RANKS, FULL],
            reference=scale_by_hand,
        ),
        fix(
            "silent-buffer-no-sync",
            "Turn the broadcast off. Each rank's scale then follows its own data.",
            partial(train_scale, sync=False),
            [TWO_RANKS, FULL],
            reference=partial(scale_by_hand, sync=False),
        ),
        control("no-ddp", "Two forwards without DDP: nothing broadcasts.", train, [PLAIN]),
        control("fsdp", "FSDP2 broadcasts no buffers, so no release fails.", train, [FSDP, FULL_FSDP]),
        control(
            "silent-buffer-fsdp",
            "Under FSDP2 each rank's scale follows its own data, as with the broadcast off.",
            train_scale,
            [FSDP],
            reference=partial(scale_by_hand, sync=False),
        ),
        control(
            "one-forward",
            "DDP with one forward per backward: the broadcast comes before anything is saved.",
            partial(train, forward=first_view_only),
            [ONE_RANK],
            reference=partial(train, forward=first_view_only),
        ),
        control(
            "eval-mode",
            "BatchNorm updates nothing and it still fails: the write is DDP's.",
            EVAL,
            [ONE_RANK],
            [Fails(Overwritten((128,)), before="2.12", finding="overwritten")],
            reference=EVAL,
        ),
        control(
            "checkpointed-batchnorm",
            "A non-reentrant checkpoint round BatchNorm hides the error: it turns the version check off.",
            partial(train, build=CheckpointedStages),
            [FULL],
            compare_buffers=False,  # recomputing updates the statistics again: that is batchnorm-stats-twice
        ),
        control(
            "reentrant",
            "A reentrant checkpoint that runs twice fails in another way, even with the broadcast off.",
            partial(train, sync=False),
            [FULL_REENTRANT],
            [Fails(Raises("RuntimeError", "Expected to mark a variable ready only once"), finding="ready-twice")],
        ),
        control(
            "silent-buffer-in-checkpoint",
            "Inside a checkpoint even the clone is wrong, because recomputing updates the scale again.",
            partial(train_scale, clone=True, checkpoint_scale=True),
            [FULL],
            [
                Fails(
                    WrongValues(partial(scale_by_hand, backward_reads="a recomputed one")), finding="recompute-differs"
                )
            ],
            reference=scale_by_hand,
        ),
    ],
)
