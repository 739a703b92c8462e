"""Three jobs from raw files to a trained model. Each can be killed at any moment, and run again."""

import io
import os
import signal
import string
from datetime import timedelta

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import nn

import gpuload as gl
from tests.support import write_at

STEPS = 120


def train(folder, model, loader, loss_of, kill_at=None):
    """Go on from the checkpoint, if there is one. Return the last loss."""
    optimizer, path, losses = torch.optim.Adam(model.parameters(), 0.03), folder / "checkpoint.pt", []
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        saved = torch.load(path)
        losses = saved["losses"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for batch in loader:
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
        if len(losses) % 25 == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"losses": losses}, folder / "new")
            os.replace(folder / "new", path)
        if len(losses) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
    return losses


class Text:
    """Documents that run through the alphabet, among empty ones. The model learns the next letter."""

    good_loss = 0.3  # guessing gives 3.3, and the ends of documents cannot be foreseen

    def write_raw(self, raw):
        rng, letters = np.random.default_rng(0), string.ascii_lowercase * 9
        for file in range(3):
            texts = [letters[rng.integers(26) :][: rng.integers(0, 4) * 50] for _ in range(300)]
            write_at(raw / f"crawl-{file}.parquet", {"text": texts}, 100)

    def prepare(self, raw, path):
        def tokenise(table):
            return {"tokens": [[1 + ord(c) - ord("a") for c in text] for text in table["text"].to_pylist() if text]}

        transform = gl.Transform(tokenise, schema={"tokens": pa.list_(pa.uint8())})
        return gl.prepare(raw, path, transform=transform, shuffle=True)

    def job(self, data):
        loader = gl.Loader(gl.Packed(data, "tokens", 33, overlap=1, eos=0), 16, shuffle=True, steps=STEPS)
        model = nn.Sequential(nn.Embedding(27, 16), nn.Linear(16, 27))
        return model, loader, lambda b: nn.functional.cross_entropy(model(b["tokens"][:, :-1]).mT, b["tokens"][:, 1:])


class Images:
    """PNG files in order of class. The window holds only one class, as it may for a large data set."""

    good_loss = 0.6  # guessing gives 2.3

    def write_raw(self, raw):
        rng = np.random.default_rng(0)
        patterns = rng.integers(25, 75, (10, 6, 6))
        for label, pattern in enumerate(patterns):
            images = []
            for _ in range(200):
                Image.fromarray((pattern + rng.integers(0, 100, (6, 6))).astype(np.uint8)).save(
                    file := io.BytesIO(), "PNG"
                )
                images.append({"bytes": file.getvalue(), "path": None})
            write_at(raw / f"train-{label:05}-of-00010.parquet", {"image": images, "label": [label] * 200})

    def prepare(self, raw, path):
        return gl.prepare(raw, path, shuffle=True)

    def job(self, data, batch_size=16, window=200):
        def decode(batch):
            pixels = np.stack([np.asarray(Image.open(io.BytesIO(image))) for image in batch["image"]])
            return torch.from_numpy(pixels).flatten(1) / 50 - 2, batch["label"]

        options = {"columns": {"image": ("image", "bytes"), "label": "label"}, "collate": decode}
        loader = gl.Loader(data, batch_size, shuffle=True, shuffle_window=window, steps=STEPS, **options)
        model = nn.Linear(36, 10)
        return model, loader, lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1])


class Events:
    """A log with a folder for each day. Each user has a daily cycle, and the model forecasts the next hour."""

    good_loss = 0.05  # the values' variance is 0.5

    def write_raw(self, raw):
        rng = np.random.default_rng(0)
        for day in range(6):
            hour, user = np.divmod(rng.permutation(24 * 30), 30)
            time = np.datetime64("2026-01-01", "ns") + (24 * day + hour).astype("m8[h]")
            value = (np.sin(hour * np.pi / 12 + user) + rng.normal(0, 0.05, len(user))).astype(np.float32)
            events = {"user": [f"user {number}" for number in user], "time": time, "value": value}
            write_at(raw / f"day=2026-01-{day + 1:02}/events.parquet", events, 300)

    def prepare(self, raw, path):
        return gl.prepare(raw, path, sort_by=["user", "time"])

    def windows(self, data):
        return gl.Windows(data, 31, by="user", time="time", max_gap=timedelta(hours=1))  # longer than a day

    def job(self, data):
        loader, model = (
            gl.Loader(self.windows(data), 32, columns=["value"], shuffle=True, steps=STEPS),
            nn.Linear(30, 1),
        )
        return (
            model,
            loader,
            lambda batch: nn.functional.mse_loss(model(batch["value"][:, :-1]), batch["value"][:, -1:]),
        )


RECIPES = {"text": Text(), "images": Images(), "events": Events()}


def run(name, raw, folder, kill_at=None):
    """Return the prepared data, the model and the loss of every step."""
    data = RECIPES[name].prepare(raw, folder / "prepared")
    torch.manual_seed(0)
    model, loader, loss_of = RECIPES[name].job(data)
    return data, model, train(folder, model, loader, loss_of, kill_at)
