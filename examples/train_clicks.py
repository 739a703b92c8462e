"""Train a click model from Parquet twice: once unbroken, and once stopped mid-epoch and resumed from a checkpoint.

Both runs must see the same batches and end with the same weights. It uses the GPU if there is one.
"""

import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from tqdm import tqdm

import gpuload as gl

FILES, ROWS_PER_FILE = 4, 100_000
DENSE, SPARSE, BUCKETS = 6, 8, 500
EPOCHS, BATCH_SIZE, STOP_AFTER = 3, 1024, 555
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_clicks(folder: Path) -> None:
    """Clicks that depend on the features, so that there is something to learn. Some counts are null."""
    rng = np.random.default_rng(0)
    weights, effects = rng.normal(size=DENSE), rng.normal(size=(SPARSE, BUCKETS))
    folder.mkdir()
    for part in range(FILES):
        dense = rng.normal(size=(DENSE, ROWS_PER_FILE))
        sparse = rng.integers(0, BUCKETS, (SPARSE, ROWS_PER_FILE), np.int32)
        score = weights @ dense + np.take_along_axis(effects, sparse, 1).sum(0) - 2
        columns = {
            "label": rng.logistic(size=ROWS_PER_FILE) < score,
            **{f"dense_{i}": pa.array(x, mask=rng.random(ROWS_PER_FILE) < 0.02) for i, x in enumerate(dense)},
            **{f"cat_{i}": ids for i, ids in enumerate(sparse)},
        }
        pq.write_table(pa.table(columns), folder / f"part-{part}.parquet", row_group_size=10_000)


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SPARSE * BUCKETS, 4)
        self.layers = nn.Sequential(nn.Linear(DENSE + 4 * SPARSE, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        embedded = self.embedding(sparse + BUCKETS * torch.arange(SPARSE, device=sparse.device))
        return self.layers(torch.cat([dense, embedded.flatten(1)], 1)).squeeze(1)


def train(
    title: str, data: Path, checkpoint: Path, stop_after: int | None = None
) -> tuple[nn.Module, list[str], gl.Stats]:
    """Go on from `checkpoint` if it exists. Returns the model, a digest of each batch, and the loader's statistics."""
    loader = gl.Loader(
        data,
        BATCH_SIZE,
        shuffle=True,
        shuffle_window=80_000,
        columns={
            "dense": gl.Stack("dense_*", dtype="float32", fill=0),
            "sparse": gl.Stack("cat_*"),
            "label": gl.Column("label", dtype="float32"),
        },
    )
    torch.manual_seed(0)
    model = ClickModel().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    step, digests = 0, []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    with tqdm(desc=f"{title:9}", total=EPOCHS * len(loader), initial=step, unit="batch") as progress:
        for epoch in range(loader.epoch, EPOCHS):
            for batch in loader:
                logits = model(batch["dense"], batch["sparse"])
                loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

                digests.append(hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in batch.values())).hexdigest())
                progress.set_postfix(epoch=epoch, loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
                if (step := step + 1) == stop_after:
                    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
                    return model, digests, loader.stats()
    return model, digests, loader.stats()


def main() -> int:
    # The loader is always repeatable; these make the model's arithmetic so on a GPU too.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)  # the model is tiny, so leave the other cores to the loader

    with tempfile.TemporaryDirectory() as folder:
        data, checkpoint = Path(folder, "clicks"), Path(folder, "checkpoint.pt")
        write_clicks(data)
        print(gl.Dataset(data), "\nThe very first run compiles the kernels, which takes some seconds.", flush=True)
        whole_model, whole, _ = train("unbroken", data, checkpoint)
        _, head, _ = train("stopped", data, checkpoint, STOP_AFTER)
        resumed_model, tail, stats = train("resumed", data, checkpoint)

    same_batches = head + tail == whole
    same_weights = all(map(torch.equal, whole_model.parameters(), resumed_model.parameters()))
    print(f"\nThe resumed run: {stats}\n")
    print(f"Same batches as the unbroken run ({len(head)} + {len(tail)} of {len(whole)}): {same_batches}")
    print(f"Same final weights, bit for bit: {same_weights}")
    return not (same_batches and same_weights)


if __name__ == "__main__":
    raise SystemExit(main())
