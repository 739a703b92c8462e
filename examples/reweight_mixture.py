"""Pretraining in three stages. Each is a job of its own, which loads the last checkpoint into another mixture."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

VOCABULARY, EOS, CONTEXT, STEPS_PER_STAGE = 61, 0, 32, 40
STAGES = [
    {"web": 0.8, "code": 0.2},
    {"web": 0.5, "maths": 0.5},  # "code" rests, and "maths" starts at its beginning
    {"web": 0.2, "code": 0.4, "maths": 0.4},  # "code" goes on where the first stage left it
]


def write_corpus(path: Path, tokens: np.ndarray) -> None:
    """Each document goes round `tokens`, from anywhere."""
    rng = np.random.default_rng(0)
    texts = [np.resize(np.roll(tokens, rng.integers(99)), rng.integers(10, 150)) for _ in range(600)]
    pq.write_table(pa.table({"tokens": pa.array(texts, pa.list_(pa.uint16()))}), path, row_group_size=50)


def train_stage(folder: Path, weights: dict[str, float]) -> tuple[list[tuple[str, int]], float]:
    """Return the source and the number of each sequence that was trained on, and the last loss."""
    sources = {
        name: (gl.Packed(folder / f"{name}.parquet", "tokens", CONTEXT + 1, overlap=1, eos=EOS), weight)
        for name, weight in weights.items()
    }
    # With `samples` as long as the whole run, no epoch of the mixture ends in it, and so no batch is short.
    mix = gl.Mix(sources, samples=10**9, source_column="source")
    columns = {"tokens": "tokens", "number": gl.Index()}
    loader = gl.Loader(mix, 16, columns=columns, shuffle=True, steps=STEPS_PER_STAGE)
    model = nn.Embedding(VOCABULARY, VOCABULARY).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.2)

    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    seen = []
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch["tokens"][:, :-1]).mT, batch["tokens"][:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += zip((mix.names[source] for source in batch["source"].tolist()), batch["number"].tolist(), strict=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return seen, loss.item()


def main(folder: Path) -> tuple[list[list[tuple[str, int]]], float]:
    for name, tokens in zip(("web", "code", "maths"), np.split(np.arange(1, VOCABULARY), 3), strict=True):
        write_corpus(folder / f"{name}.parquet", tokens)
    stages = [train_stage(folder, weights) for weights in STAGES]
    return [seen for seen, _ in stages], stages[-1][1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        seen, loss = main(Path(scratch))
    sequences = [sequence for stage in seen for sequence in stage]
    print(f"Trained on {len(sequences)} sequences, of which {len(set(sequences))} differ. Last loss: {loss:.2f}")
