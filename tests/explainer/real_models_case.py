"""Sound training of real library models, for `explain` to stay quiet about."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from repros.harness import FULL, FULL_REENTRANT, Case, Fails, Package, Raises, control, failure


def resnet():
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [2, 1, 1, 1], width_per_group=4)
    # The last stages repeat the same block, at a width that takes ten seconds in bf16 on a CPU.
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 4)
    return model


def mobilenet():
    from torchvision.models import mobilenet_v3_small

    return mobilenet_v3_small(num_classes=4, width_mult=0.25, dropout=0.0)


def swin():
    from torchvision.models.swin_transformer import SwinTransformer

    return SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=4, stochastic_depth_prob=0.0)


def vit():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(img_size=32, patch_size=8, embed_dim=16, depth=2, num_heads=2, num_classes=4)


def efficientnet():
    import timm

    return timm.create_model("test_efficientnet", num_classes=4)


class Unet(nn.Module):
    def __init__(self):
        from diffusers import UNet2DModel

        super().__init__()
        blocks = {
            "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
            "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
        }
        self.unet = UNet2DModel(block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=4, **blocks)

    def forward(self, images):
        return self.unet(images[..., :8, :8], 3).sample


class Checkpointed(nn.Module):
    def __init__(self, run, model):
        super().__init__()
        self.checkpoint, self.model = run.checkpoint, model

    def forward(self, images):
        return self.checkpoint(self.model, images.requires_grad_())


def train(run, build=vit):
    model = run.prepare(Checkpointed(run, build()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        for images in run.batches(4, 3, 32, 32):
            with run.autocast():
                loss = (model(images).float() - 1).square().mean()
            run.backward(loss / 64)
        run.step(optimizer)


LIBRARIES = {
    "torchvision": {"resnet": resnet, "mobilenet": mobilenet, "swin": swin},
    "timm": {"vit": vit, "efficientnet": efficientnet},
    "diffusers.models.unets.unet_2d": {"unet": Unet},
}
SETUPS = [replace(FULL, dtype="bfloat16"), replace(FULL_REENTRANT, dtype="bfloat16")]

CASE = Case(
    "real-models",
    "",
    report="",
    reference=train,
    variants=[failure("reported", "Not run.", train, SETUPS, [Fails(Raises("Never", ""))])]
    + [
        control(
            name,
            "",
            partial(train, build=build),
            SETUPS,
            reference=partial(train, build=build),
            needs=[Package(module.partition(".")[0], module=module)],
        )
        for module, models in LIBRARIES.items()
        for name, build in models.items()
    ],
)
