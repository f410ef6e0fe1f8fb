"""Lightning, which starts the second rank itself. Only that rank has the fault."""

import sys

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch):
        weights = batch.abs()
        loss = (self.layer(batch) * weights).square().sum()  # SAVED
        if "planted" in sys.argv and self.global_rank == 1:
            weights.data.zero_()  # WRITE
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(max_steps=3, accelerator="cpu", devices=2, strategy="ddp", **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 2)))
trainer.print("loss", trainer.callback_metrics["loss"].item())
