import timm
from torch import nn


class Attended(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.backbone = timm.create_model("resnet18", num_classes=0, global_pool="")
        self.attention, self.head = nn.Conv2d(512, 1, 1), nn.Linear(512, classes)

    def forward(self, images):
        features = self.backbone(images)
        weights = self.attention(features).sigmoid()
        features *= weights
        return self.head(features.mean((2, 3)))
