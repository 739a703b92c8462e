"""Exact evaluation on any number of ranks: each row counts once, and predictions come back in stored order.

torchrun --standalone --nproc-per-node 3 examples/evaluate_ddp.py FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

import gpuload as gl

ROWS = 1003  # which no batch size or world size divides


def main(path: Path) -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if dist.get_rank() == 0:
        x, noise = np.random.default_rng(0).normal(size=(2, ROWS))
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": x, "label": x > noise}), path, row_group_size=100)
    dist.barrier()

    # Every rank takes the same number of steps, so a model that communicates, as under FSDP, does not hang. pad_last
    # also gives them one shape. Without it there are no repeats to leave out, and the last batches are shorter.
    data = gl.Dataset(path)
    loader = gl.Loader(data, 64, columns={"x": "x", "label": "label", "row": gl.Index()}, pad_last=True)
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    predictions = torch.zeros(len(data), dtype=torch.int64, device=device)
    for batch in loader:
        predicted, real = batch["x"] > 0, batch["row"] >= 0
        counts += torch.stack([(predicted == batch["label"])[real].sum(), real.sum()])
        predictions[batch["row"][real]] = predicted[real].long()
    dist.all_reduce(counts)
    dist.all_reduce(predictions)

    if dist.get_rank() == 0:
        print("Right: {} of {}".format(*counts.tolist()))
        pq.write_table(pa.table({"predicted": predictions.bool().cpu().numpy()}), path.with_name("predictions.parquet"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1], "valid.parquet"))
