"""Images from a bytes column, decoded and augmented in `collate`. The crops repeat in every run. It needs Pillow."""

import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

import gpuload as gl

SIDE, CROP = 24, 16


def write_images(path: Path) -> None:
    """Noisy stripes, across or down."""
    rng, images = np.random.default_rng(0), []
    labels, stripes = rng.integers(0, 2, 1000), np.tile(np.arange(SIDE) % 4 * 60, (SIDE, 1))
    for label in labels:
        pixels = (stripes.T if label else stripes) + rng.integers(0, 70, (SIDE, SIDE))
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
        images.append(file.getvalue())
    pq.write_table(pa.table({"image": images, "label": labels}), path, row_group_size=100)


def decode(batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """It runs on the loader's threads, so it uses no global generator. Its tensors are then moved to the GPU."""
    crops = []
    for data, seed in zip(batch["image"], batch["seed"].tolist(), strict=True):
        top, left = np.random.default_rng(seed).integers(0, SIDE - CROP + 1, 2)
        crops.append(np.asarray(Image.open(io.BytesIO(data)))[top : top + CROP, left : left + CROP])
    return torch.from_numpy(np.stack(crops))[:, None], batch["label"]


def main(folder: Path) -> float:
    write_images(folder / "images.parquet")
    columns = {"image": "image", "label": "label", "seed": gl.Seed()}
    loader = gl.Loader(folder, 50, columns=columns, collate=decode, shuffle=True)

    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(4):
        for images, labels in loader:
            logits = model(images / 255 - 0.5)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
    return (logits.argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Accuracy on the last batch: {main(Path(scratch)):.3f}")
