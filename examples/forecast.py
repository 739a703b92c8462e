"""Forecasting on sliding windows, which never span two sensors, an outage, or the end of the training period."""

import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

SENSORS, HOURS, PAST, FUTURE = 12, 1500, 48, 6
CUTOFF = datetime(2026, 2, 20)


def write_readings(path: Path) -> None:
    """Sorted by sensor and then time. Each sensor has a daily cycle, and some hours are missing."""
    rng = np.random.default_rng(0)
    sensor, hour = np.divmod(np.arange(SENSORS * HOURS), HOURS)
    load = (1 + sensor / 4) * np.sin(hour * np.pi / 12 + sensor) + rng.normal(0, 0.1, len(hour))
    time = np.datetime64("2026-01-01", "ms") + hour.astype("m8[h]")
    table = pa.table({"sensor": sensor, "time": time, "load": load}).filter(rng.random(len(hour)) > 0.003)
    pq.write_table(table, path, row_group_size=1000)


def main(folder: Path) -> float:
    write_readings(folder / "readings.parquet")
    data, columns = gl.Dataset(folder), {"load": gl.Column("load", dtype="float32"), "sensor": "sensor"}
    how = {"by": "sensor", "time": "time", "max_gap": timedelta(hours=1), "static": "sensor"}
    train = gl.Windows(data.filter([("time", "<", CUTOFF)]), PAST + FUTURE, **how)
    valid = gl.Windows(data.filter([("time", ">=", CUTOFF)]), PAST + FUTURE, FUTURE, **how)
    print(train)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    linear, offsets = nn.Linear(PAST, FUTURE).to(device), nn.Embedding(SENSORS, 1).to(device)

    def errors(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        past, future = batch["load"].split([PAST, FUTURE], dim=1)  # load is [B, 54], and sensor [B]
        return (linear(past) + offsets(batch["sensor"]) - future).square().mean(1)

    optimizer = torch.optim.Adam([*linear.parameters(), *offsets.parameters()], 0.02)
    for batch in gl.Loader(train, 128, columns=columns, shuffle=True, steps=400):
        optimizer.zero_grad()
        errors(batch).mean().backward()
        optimizer.step()
    return sum(errors(batch).sum().item() for batch in gl.Loader(valid, 256, columns=columns)) / len(valid)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Mean squared error after the cutoff: {main(Path(scratch)):.3f}")
