"""Lightning runs on two ranks that note the rows of each step: fit.py DATA OUT [hook|argument CHECKPOINT]...

With no checkpoint there is one run, from the start. Runs share their processes, since importing Lightning is slow.
"""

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

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ModelWithHook(Model):
    def train_dataloader(self):
        return train_loader()


def train_loader():
    return gl.Loader(data, 10, shuffle=True, shuffle_window=20, device="cpu")


def fit(out, train, valid, checkpoint):
    torch.manual_seed(0)
    model = ModelWithHook() if train is None else Model()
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
    trainer.fit(model, train, valid, ckpt_path=checkpoint)
    result = model.seen | {"weight": model.layer.weight.item()}
    (out / f"rank{trainer.global_rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    data, out, *resumes = sys.argv[1:]
    # All are made before the first run starts the ranks.
    runs = [
        (train_loader() if how == "argument" else None, gl.Loader(data, 20, device="cpu"), checkpoint)
        for how, checkpoint in list(zip(resumes[::2], resumes[1::2], strict=True)) or [("argument", None)]
    ]
    for number, run in enumerate(runs):
        fit(Path(out, str(number)), *run)
