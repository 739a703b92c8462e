"""Decoding and cropping JPEGs in `collate`, beside torch's DataLoader with as many workers. It needs Pillow."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import gpuload as gl
from benchmarks import jobs, throughput
from benchmarks.report import Figure

IMAGES, SIDE, CROP, BATCH_SIZE = 4096, 256, 224, 64


def write(path: Path) -> None:
    """Smooth shapes under noise, which come to about the size of photographs."""
    rng, images = np.random.default_rng(2026), []
    for _ in range(IMAGES):
        shapes = np.asarray(Image.fromarray(rng.integers(0, 220, (12, 12, 3), np.uint8)).resize((SIDE, SIDE)))
        pixels = np.minimum(shapes, 225) + rng.integers(0, 30, (SIDE, SIDE, 1), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
        images.append(file.getvalue())
    pq.write_table(pa.table({"id": range(IMAGES), "image": images}), path.with_suffix(".partial"), row_group_size=256)
    path.with_suffix(".partial").rename(path)


def cropped(data: bytes, seed: int) -> np.ndarray:
    top, left = divmod(seed % (SIDE - CROP) ** 2, SIDE - CROP)
    return np.array(Image.open(io.BytesIO(data)).crop((left, top, left + CROP, top + CROP)))


def collate(batch: dict[str, Any]) -> dict[str, Any]:
    crops = list(map(cropped, batch["image"], batch["id"].tolist()))
    return {"id": batch["id"], "image": torch.from_numpy(np.stack(crops))}


class InMemory(torch.utils.data.Dataset):
    """The DataLoader's best case: it reads no file."""

    def __init__(self, path: Path) -> None:
        self._images = pq.read_table(path)["image"].to_pylist()

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"id": row, "image": cropped(self._images[row], row)}


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "clicks":  # once, whichever workloads there are
        return
    if not (path := folder.parent / "images.parquet").exists():
        write(path)
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "shuffle": True}
    theirs = torch.utils.data.DataLoader(InMemory(path), num_workers=jobs.THREADS, persistent_workers=True, **options)

    def ours() -> Iterator[dict[str, Any]]:
        with gl.Loader(
            path, collate=collate, workers=jobs.THREADS, shuffle_window=1024, device="cpu", **options
        ) as own:
            yield from own

    if _sums(theirs) != _sums(ours()):
        raise SystemExit("images: the two loaders' pixels differ")
    runs = [
        (
            throughput.rate(lambda: throughput.count_rows(ours()), IMAGES),
            throughput.rate(lambda: throughput.count_rows(theirs), IMAGES),
        )
        for _ in range(repeats)
    ]
    yield throughput.ratio("images: collate over torch's DataLoader", runs, 1)


def _sums(batches: Iterable[dict[str, Any]]) -> list[tuple[int, int]]:
    return sorted(
        pair
        for batch in batches
        for pair in zip(batch["id"].tolist(), batch["image"].sum((1, 2, 3)).tolist(), strict=True)
    )
