"""DLRM on Criteo-shaped clicks: fit the features, train on down-sampled negatives, save everything, and serve it."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

DAYS, ROWS_PER_DAY, DENSE, SPARSE = 4, 40_000, 13, 26
NEGATIVE_RATE, CROSS_BUCKETS, WIDTH = 0.25, 1000, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_clicks(folder: Path) -> None:
    """A file for each day, with counts and hexadecimal ids. Both have nulls, and few of the rows are clicks."""
    rng, shape = np.random.default_rng(0), (SPARSE, ROWS_PER_DAY)
    effects, pair_effects = rng.normal(size=500), rng.normal(size=(6, 6))
    words = pa.array([f"{word:08x}" for word in rng.integers(0, 2**32, 500)])
    folder.mkdir()
    for day in range(DAYS):
        counts = rng.lognormal(2, 1.5, (DENSE, ROWS_PER_DAY)).astype(np.int32)
        ids = (np.geomspace(5, 500, SPARSE)[:, None] ** rng.random(shape) - 1).astype(int)
        score = 0.8 * np.log1p(counts[0]) + effects[ids[12]] + pair_effects[ids[0], ids[1]] - 5
        columns = {
            "id": np.arange(ROWS_PER_DAY) + day * ROWS_PER_DAY,
            "label": (rng.logistic(size=ROWS_PER_DAY) < score).astype(np.int8),
            **{f"dense_{i}": pa.array(x, mask=rng.random(len(x)) < 0.1) for i, x in enumerate(counts)},
            **{f"cat_{i}": words.take(pa.array(x, mask=rng.random(len(x)) < 0.05)) for i, x in enumerate(ids)},
        }
        pq.write_table(pa.table(columns), folder / f"day_{day}.parquet", row_group_size=10_000)


def feature_columns(fitted: dict[str, Any]) -> dict[str, Any]:
    """Training and serving both make their specs here, from the same saved numbers."""
    medians = {name: column["quantiles"][0] for name, column in fitted["statistics"].items()}
    ids = [gl.Category(name, words, unknown=len(words)) for name, words in fitted["vocabularies"].items()]
    return {
        "dense": gl.Stack(list(medians), dtype="float32", fill=medians),
        "sparse": gl.Stack(ids),
        "cross": gl.Column(gl.Crossed(["cat_0", "cat_1"], CROSS_BUCKETS), fill=CROSS_BUCKETS),
    }


class DLRM(nn.Module):
    def __init__(self, fitted: dict[str, Any]) -> None:
        super().__init__()
        sizes = torch.tensor([*(len(words) + 1 for words in fitted["vocabularies"].values()), CROSS_BUCKETS + 1])
        self.first_ids = nn.Buffer(sizes.cumsum(0) - sizes)  # one table holds the embeddings of all the features
        self.embedding = nn.Embedding(int(sizes.sum()), WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.ReLU(), nn.Linear(32, WIDTH))
        self.pairs = nn.Buffer(torch.triu_indices(len(sizes) + 1, len(sizes) + 1, offset=1))
        self.top = nn.Sequential(nn.Linear(WIDTH + self.pairs.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        dense = self.bottom(batch["dense"].log1p() - 2)
        sparse = self.embedding(torch.column_stack([batch["sparse"], batch["cross"]]) + self.first_ids)
        vectors = torch.cat([dense[:, None], sparse], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)

    @torch.no_grad()
    def probabilities(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Training saw too few negatives, which raised the odds of a click. This takes that back."""
        return torch.sigmoid(self(batch) + math.log(NEGATIVE_RATE))


def train(data: gl.Dataset, saved: Path) -> None:
    fitted = {
        "statistics": data.statistics("dense_*", quantiles=[0.5]),
        "vocabularies": data.vocabulary("cat_*", min_count=20),
    }
    model = DLRM(fitted).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    columns = feature_columns(fitted) | {"label": gl.Column("label", dtype="float32")}
    # Each epoch has every click, and another quarter of the other rows.
    sampled = gl.Sampled(data, {0: NEGATIVE_RATE, 1: 1}, by="label")
    loader = gl.Loader(sampled, 512, columns=columns, shuffle=True)
    for _ in range(3):
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    saved.mkdir()
    (saved / "features.json").write_text(json.dumps(fitted))
    (saved / "schema.arrow").write_bytes(data.schema.serialize())
    torch.save(model.state_dict(), saved / "model.pt")


class Server:
    """It needs only what `train` has saved."""

    def __init__(self, saved: Path) -> None:
        fitted = json.loads((saved / "features.json").read_text())
        self.columns, self.schema = feature_columns(fitted), pa.ipc.read_schema(saved / "schema.arrow")
        self.model = DLRM(fitted).to(DEVICE)
        self.model.load_state_dict(torch.load(saved / "model.pt", map_location=DEVICE, weights_only=True))

    def predict(self, request: str) -> list[float]:
        batch = gl.to_batch(json.loads(request), self.columns, schema=self.schema, device=DEVICE)
        return self.model.probabilities(batch).tolist()


def main(folder: Path) -> dict[str, float]:
    write_clicks(folder / "clicks")
    *earlier_days, last_day = gl.Dataset(folder / "clicks").files
    train(gl.Dataset(earlier_days), folder / "saved")

    server = Server(folder / "saved")
    batches = list(gl.Loader(last_day, 4096, columns=server.columns | {"label": "label"}))
    predicted = torch.cat([server.model.probabilities(batch) for batch in batches])
    clicked = torch.cat([batch["label"] for batch in batches]).bool()
    # Each request is one row of JSON, in which a null has no type at all.
    served = [server.predict(json.dumps([row]))[0] for row in pq.read_table(last_day)[:100].to_pylist()]
    return {
        "AUC": float(torch.searchsorted(predicted[~clicked].sort().values, predicted[clicked]).sum())
        / float(clicked.sum() * (~clicked).sum()),
        "predicted clicks over real ones": float(predicted.sum() / clicked.sum()),
        "largest difference in serving": float((predicted[:100].cpu() - torch.tensor(served)).abs().max()),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, value in main(Path(scratch)).items():
            print(f"{name}: {value:.3g}")
