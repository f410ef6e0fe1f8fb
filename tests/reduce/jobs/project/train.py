"""A job of several files, on a timm model."""

import torch
from model import Attended

model = Attended(3)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for images in torch.utils.data.DataLoader(torch.randn(8, 3, 64, 64), 4, num_workers=1):
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), torch.randint(3, (4,)))
    loss.backward()
    optimizer.step()
