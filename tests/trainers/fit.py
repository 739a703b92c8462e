"""A Lightning run on two ranks that notes the rows of each step: fit.py DATA OUT hook|argument [CHECKPOINT]."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import gpuload as gl


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = {"train": [], "valid": []}

    def training_step(self, batch, _):
        self.seen["train"].append(batch["id"].tolist())
        return self.layer(batch["id"][:, None] / 100).square().mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.seen["valid"].append(batch["id"].tolist())

    def train_dataloader(self):
        return gl.Loader(data, 10, shuffle=True, shuffle_window=20, device="cpu")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    data, out, how, *checkpoint = sys.argv[1:]
    valid = gl.Loader(data, 20, device="cpu")
    torch.manual_seed(0)
    model = Model()
    train = None
    if how == "argument":
        train = model.train_dataloader()
        del Model.train_dataloader
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        callbacks=[
            ModelCheckpoint(out, "{step}", every_n_train_steps=2, save_top_k=-1),
            ModelCheckpoint(out, "{epoch}", save_top_k=-1),
        ],
    )
    trainer.fit(model, train, valid, ckpt_path=checkpoint[0] if checkpoint else None)
    result = model.seen | {"weight": model.layer.weight.item()}
    Path(out, f"rank{trainer.global_rank}.json").write_text(json.dumps(result))
