"""A small language model on two packed corpora, mixed 9 to 1, with attention kept inside each document."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuload as gl

VOCABULARY, EOS, CONTEXT, WIDTH = 64, 0, 32, 32


def write_corpus(path: Path, documents: int, tokens: np.ndarray) -> Path:
    """Each document goes round `tokens`, from anywhere."""
    rng = np.random.default_rng(documents)
    texts = [np.resize(np.roll(tokens, rng.integers(99)), rng.integers(10, 150)) for _ in range(documents)]
    pq.write_table(pa.table({"tokens": pa.array(texts, pa.list_(pa.uint16()))}), path, row_group_size=100)
    return path


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        allowed = (segments[:, :, None] == segments[:, None, :]).tril()
        return self.head(self.layer(self.tokens(tokens) + self.positions(positions), ~allowed))


def main(folder: Path) -> dict[str, float]:
    web = write_corpus(folder / "web.parquet", 2000, np.arange(1, 40))
    code = write_corpus(folder / "code.parquet", 50, np.arange(40, VOCABULARY))
    # A sequence has one token more than the context, and shares it with the next: every token is a label once.
    how = {"length": CONTEXT + 1, "overlap": 1, "eos": EOS, "positions": "positions", "segments": "segments"}
    sources = {"web": (gl.Packed(web, "tokens", **how), 0.9), "code": (gl.Packed(code, "tokens", **how), 0.1)}
    mix = gl.Mix(sources, source_column="source")
    print(mix, *(source for source, _ in sources.values()), sep="\n")

    model = Model().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in gl.Loader(mix, 20, shuffle=True, steps=100):
        logits = model(*(batch[name][:, :-1] for name in ("tokens", "positions", "segments")))
        losses = nn.functional.cross_entropy(logits.mT, batch["tokens"][:, 1:], reduction="none").mean(1)
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    return {name: losses[batch["source"] == number].mean().item() for number, name in enumerate(mix.names)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("Last loss by source:", main(Path(scratch)))
