"""Text classification from raw strings: a transform splits them, and EmbeddingBag takes batches of any lengths."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

TOPICS = {"sport": "Goal match team coach", "money": "Bank loan price tax", "food": "Soup bake salt oven"}
BUCKETS = 1 << 14


def write_articles(path: Path) -> None:
    rng, common = np.random.default_rng(0), ["the", "a", "of", "and", "new", "said", "today", "more"]
    topics = rng.choice(list(TOPICS), 6000)
    texts = [" ".join(rng.choice(TOPICS[topic].split() + common, rng.integers(8, 40))) for topic in topics]
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts, "topic": topics}), path, row_group_size=500)


def tokenise(table: pa.Table) -> pa.Table:
    return table.append_column("words", pc.utf8_split_whitespace(pc.utf8_lower(table["text"])))


def main(folder: Path) -> float:
    write_articles(folder / "articles.parquet")
    train, valid = gl.Dataset(folder).split("id", [0.9, 0.1])
    topics = train.vocabulary("topic")
    columns = {"words": gl.Ragged(gl.Hashed("words", BUCKETS)), "topic": gl.Category("topic", topics)}

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.EmbeddingBag(BUCKETS, len(topics), include_last_offset=True).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loader = gl.Loader(train, 64, columns=columns, transform=tokenise, shuffle=True)
    for _ in range(3):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(*batch["words"]), batch["topic"])  # values and offsets
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    batches = gl.Loader(valid, 256, columns=columns, transform=tokenise)
    return sum(int((model(*batch["words"]).argmax(1) == batch["topic"]).sum()) for batch in batches) / len(valid)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Accuracy: {main(Path(scratch)):.3f}")
