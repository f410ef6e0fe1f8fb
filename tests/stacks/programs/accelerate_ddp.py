"""accelerate on two ranks, with bfloat16, accumulation and clipping."""

import sys

import accelerate
import torch
from torch import nn

accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
assert accelerator.num_processes == 2
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 4))
loader = torch.utils.data.DataLoader(torch.randn(48, 4), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1), loader)
for batch in loader:
    with accelerator.accumulate(model):
        weights = batch.abs()
        loss = (model(batch) * weights).square().mean()  # SAVED
        if "planted" in sys.argv:
            weights.data.clamp_(max=0.5)  # WRITE
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.print("loss", loss.item())
accelerator.end_training()
