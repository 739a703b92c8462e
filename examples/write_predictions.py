"""Train on several ranks, then write a prediction for every row with its id. Each rank streams into its own file.

torchrun --standalone --nproc-per-node 3 examples/write_predictions.py FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

import gpuload as gl

ROWS, FEATURES = 10_007, 5  # no batch size or world size divides the rows
RESULT = pa.schema({"customer": pa.string(), "churn": pa.float32()})


def write_customers(folder: Path) -> None:
    rng = np.random.default_rng(0)
    features = rng.normal(100, 20, (FEATURES, ROWS))
    columns = {
        "customer": [f"c-{number}" for number in rng.permutation(ROWS)],
        "churned": features[0] - features[1] > rng.normal(0, 5, ROWS),
        **{f"x_{i}": pa.array(x, mask=rng.random(ROWS) < 0.02) for i, x in enumerate(features)},
    }
    folder.mkdir(parents=True)
    pq.write_table(pa.table(columns), folder / "customers.parquet", row_group_size=500)


def main(folder: Path) -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, unfinished, fitted = dist.get_rank(), folder / "predictions.unfinished", [{}]
    if rank == 0:  # one rank fits the features, and tells the others
        write_customers(folder / "customers")
        unfinished.mkdir()
        fitted = [gl.Dataset(folder / "customers").statistics("x_*")]
    dist.broadcast_object_list(fitted)

    data, means = gl.Dataset(folder / "customers"), {name: column["mean"] for name, column in fitted[0].items()}
    features = gl.Stack(list(means), dtype="float32", fill=means)
    mean, std = (torch.tensor([column[key] for column in fitted[0].values()], device=device) for key in ("mean", "std"))

    def standardise(batch: dict) -> dict:
        return batch | {"x": (batch["x"] - mean) / std}

    model = nn.Linear(FEATURES, 1).to(device)
    parallel, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.1)
    columns = {"x": features, "y": gl.Column("churned", dtype="float32")}
    loader = gl.Loader(data, 64, columns=columns, collate=standardise, shuffle=True, drop_last=True)
    for _ in range(2):
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(parallel(batch["x"])[:, 0], batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    # The id travels in the batch, so the order of the rows does not matter. pad_last gives every rank whole batches, as
    # a compiled or sharded model needs, and Index marks the repeated rows that it adds.
    columns = {"x": features, "customer": "customer", "row": gl.Index()}
    with pq.ParquetWriter(unfinished / f"part-{rank}.parquet", RESULT) as writer, torch.no_grad():
        for batch in gl.Loader(data, 1024, columns=columns, collate=standardise, pad_last=True):
            churn = model(batch["x"])[:, 0].sigmoid().cpu().numpy()
            writer.write_table(pa.table([batch["customer"], churn], RESULT).filter(batch["row"].cpu().numpy() >= 0))
    dist.barrier()
    if rank == 0:  # so that no reader finds some of the predictions without the others
        unfinished.rename(folder / "predictions")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
