"""Learning to rank: a sample is all the documents of one query, and the loss compares them with each other."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

QUERIES, FEATURES, TOP = 1200, 12, 10


def write_judgements(folder: Path) -> None:
    """A row for each query and document. Files and row groups end anywhere, also in the middle of a query."""
    rng = np.random.default_rng(0)
    query = np.repeat(np.arange(QUERIES), rng.integers(5, 60, QUERIES))
    features = rng.normal(size=(FEATURES, len(query))).astype(np.float32)
    quality = features[0] * features[1] + features[2] + rng.normal(0, 0.3, len(query))
    table = pa.table(
        {"query": [f"q{number}" for number in query], "relevance": np.digitize(quality, [0, 1, 2, 3])}
        | {f"f_{number}": values for number, values in enumerate(features)}
    )
    for number, start in enumerate(range(0, len(table), 10_000)):
        pq.write_table(table.slice(start, 10_000), folder / f"part-{number}.parquet", row_group_size=3000)


def softmax_loss(scores: torch.Tensor, relevance: gl.PaddedBatch) -> torch.Tensor:
    """ListNet's loss, with each query's gains as the target. Padding has no gain, and takes no share of the softmax."""
    gains = 2**relevance.values - 1
    log_shares = scores.masked_fill(~relevance.mask, -1e9).log_softmax(1)
    return -(gains / gains.sum(1, keepdim=True).clamp(min=1) * log_shares).sum(1).mean()


def ndcg(scores: torch.Tensor, relevance: gl.PaddedBatch) -> torch.Tensor:
    """The NDCG of the first TOP documents, for each query that has a relevant one."""
    gains = 2**relevance.values - 1
    order = scores.masked_fill(~relevance.mask, -torch.inf).argsort(1, descending=True)[:, :TOP]
    discounts = torch.arange(2, order.shape[1] + 2, device=gains.device).log2()
    found = (gains.gather(1, order) / discounts).sum(1)
    ideal = (gains.topk(order.shape[1]).values / discounts).sum(1)
    return (found / ideal)[ideal > 0]


def main(folder: Path) -> float:
    write_judgements(folder)
    train, valid = (gl.Groups(part, "query") for part in gl.Dataset(folder).split("query", [0.8, 0.2]))
    print(train)
    # Each arrives as a PaddedBatch. The features are [B, T, 12], where T is the most documents of any query in it.
    columns = {"features": gl.Stack("f_*"), "relevance": gl.Column("relevance", dtype="float32")}

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten()).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in gl.Loader(train, 32, columns=columns, shuffle=True, steps=300):
        optimizer.zero_grad()
        softmax_loss(model(batch["features"].values), batch["relevance"]).backward()
        optimizer.step()

    with torch.no_grad():
        batches = gl.Loader(valid, 128, columns=columns)
        return torch.cat([ndcg(model(batch["features"].values), batch["relevance"]) for batch in batches]).mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"NDCG@{TOP} on new queries: {main(Path(scratch)):.3f}")
