"""Next-item prediction from an event log: sort the log by user once, and train on each user's latest events."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

USERS, ITEMS, DAYS, HISTORY = 3000, 40, 5, 20
PADDING = -100  # the label that cross_entropy ignores


def write_log(folder: Path) -> None:
    """A file for each day, in order of time. Users mostly step through the items, by a step that their country sets."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(USERS), rng.geometric(0.08, USERS))
    country = user % 3
    steps = np.where(rng.random(len(user)) < 0.9, 1 + country, rng.integers(0, ITEMS, len(user)))
    second = np.sort(user * 10**6 + rng.integers(0, DAYS * 86_400, len(user))) % 10**6
    events = {"user": user, "country": country, "time": np.datetime64("2026-01-01", "s") + second}
    log = pa.table(events | {"item": [f"sku-{item}" for item in steps.cumsum() % ITEMS]})
    folder.mkdir()
    for day in range(DAYS):
        pq.write_table(log.filter(second // 86_400 == day).sort_by("time"), folder / f"day-{day}.parquet")


class NextItem(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.items, self.countries = nn.Embedding(items, 32), nn.Embedding(3, 32)
        self.gru, self.head = nn.GRU(64, 64, batch_first=True), nn.Linear(64, items)

    def forward(self, items: torch.Tensor, country: torch.Tensor) -> torch.Tensor:
        """Score the item that follows each event. The padding comes last, so it changes no real event's scores."""
        events = self.items(items.clamp(min=0))
        context = self.countries(country)[:, None].expand_as(events)
        return self.head(self.gru(torch.cat([events, context], dim=2))[0])


def main(folder: Path) -> float:
    write_log(folder / "log")
    events = gl.prepare(folder / "log", folder / "by_user", sort_by=["user", "time"])
    train, valid = events.split("user", [0.9, 0.1])
    vocabulary = train.vocabulary("item")
    columns = {
        "items": gl.Padded(gl.Category("item", vocabulary), value=PADDING),  # values [B, T] and lengths [B]
        "country": "country",  # [B], since it is static
    }

    def histories(part: gl.Dataset) -> gl.Groups:
        return gl.Groups(part, "user", time="time", last=HISTORY + 1, static="country")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = NextItem(len(vocabulary)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in gl.Loader(histories(train), 64, columns=columns, shuffle=True, drop_last=True, steps=120):
        items = batch["items"].values
        scores = model(items, batch["country"])
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores[:, :-1].transpose(1, 2), items[:, 1:]).backward()
        optimizer.step()

    # Predict the last event of each user who was held out, and who has an earlier one.
    hits = []
    with torch.no_grad():
        for batch in gl.Loader(histories(valid), 256, columns=columns):
            items, lengths = batch["items"]
            (users,) = torch.where(lengths > 1)
            predicted = model(items, batch["country"]).argmax(2)
            hits.append(predicted[users, lengths[users] - 2] == items[users, lengths[users] - 1])
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"The last item is predicted for {main(Path(scratch)):.0%} of new users")
