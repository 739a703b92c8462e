"""Training on one day after another, each shuffled by itself. A checkpoint may be saved after any batch."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

ROWS_PER_DAY, BATCH_SIZE = 1000, 128


def write_day(folder: Path, day: int) -> None:
    """The label depends on a direction that turns a little every day, so the order of the days matters."""
    x = np.random.default_rng(day).standard_normal((2, ROWS_PER_DAY), np.float32)
    label = x[0] * np.cos(day / 3) + x[1] * np.sin(day / 3) > 0
    table = pa.table({"id": day * ROWS_PER_DAY + np.arange(ROWS_PER_DAY), "x0": x[0], "x1": x[1], "label": label})
    (folder / f"day={day}").mkdir(parents=True)
    pq.write_table(table, folder / f"day={day}" / "part-0.parquet", row_group_size=250)


def train(folder: Path, checkpoint: Path, crash_after: int | None = None) -> tuple[nn.Module, list[list[int]]]:
    """Train on all that has landed since the checkpoint. Return the model, and the ids of each batch."""
    torch.manual_seed(0)
    model = nn.Linear(2, 1).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), 2.0, momentum=0.5, weight_decay=0.01)
    saved = torch.load(checkpoint) if checkpoint.exists() else None
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    data, trained = gl.Dataset(folder), []
    columns = {"id": "id", "x": gl.Stack("x*"), "label": gl.Column("label", dtype="float32")}
    for day in sorted(data.vocabulary("day")):
        if saved and day < saved["day"]:
            continue
        # Each day has a loader of its own, so its state does not mind that later days have landed.
        with gl.Loader(
            data.filter([("day", "==", day)]), BATCH_SIZE, columns=columns, shuffle=True, seed=day
        ) as loader:
            if saved and day == saved["day"]:
                loader.load_state_dict(saved["loader"])
            # After a state from the day's last batch, this makes the pass empty. Without it the day would be repeated.
            loader.set_epoch(0)
            for batch in loader:
                loss = nn.functional.binary_cross_entropy_with_logits(model(batch["x"])[:, 0], batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                torch.save({"day": day} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
                trained.append(batch["id"].tolist())
                if len(trained) == crash_after:
                    return model, trained
    return model, trained


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, checkpoint = Path(scratch, "events"), Path(scratch, "checkpoint.pt")
        for day in range(3):
            write_day(folder, day)
        _, before = train(folder, checkpoint, crash_after=16)  # on the last batch of the second day
        write_day(folder, 3)
        _, after = train(folder, checkpoint)
    print("The day of each batch:", *(ids[0] // ROWS_PER_DAY for ids in before), "| restart |", end=" ")
    print(*(ids[0] // ROWS_PER_DAY for ids in after))
