"""Fine-tune a causal model of `transformers` on prompts and answers, with whole examples packed into sequences.

The model here is a tiny Llama that learns to add, and the tokens are bytes. For a real run, load a pretrained model and
its tokenizer instead.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

import gpuload as gl

END = 0


def write_sums(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    greetings, numbers = rng.choice(["", "Hi! ", "Quick one: "], rows), rng.integers(0, 5, (rows, 2))
    prompts = [f"{greeting}{a}+{b}=" for greeting, (a, b) in zip(greetings, numbers, strict=True)]
    table = pa.table({"id": range(rows), "prompt": prompts, "answer": numbers.sum(axis=1).astype(str)})
    pq.write_table(table, path, row_group_size=500)


def tokenise(table: pa.Table) -> dict[str, list[list[int]]]:
    """Only the answer and the token that ends it are learnt."""
    prompts = [list(text.encode()) for text in table["prompt"].to_pylist()]
    answers = [[*text.encode(), END] for text in table["answer"].to_pylist()]
    pairs = list(zip(prompts, answers, strict=True))
    return {
        "input_ids": [prompt + answer for prompt, answer in pairs],
        "labels": [[-100] * len(prompt) + answer for prompt, answer in pairs],
    }


def main(folder: Path) -> float:
    write_sums(folder / "sums.parquet", 4000)
    train, valid = (part.map(tokenise) for part in gl.Dataset(folder / "sums.parquet").split("id", [0.9, 0.1]))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    examples = gl.Packed(train, ["input_ids", "labels"], 64, whole=True)
    print(examples)
    for batch in gl.Loader(examples, batch_size=4, shuffle=True, steps=400, collate=gl.transformers_inputs):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # Each example is in a row of its own here, so this also shows that training did not lean on packed neighbours.
    right, buckets = 0, gl.Buckets(valid, "input_ids", max_tokens=1024)
    for batch in gl.Loader(buckets, batch_size=None, collate=gl.transformers_inputs):
        with torch.no_grad():
            predicted, labels = model(**batch).logits.argmax(dim=-1)[:, :-1], batch["labels"][:, 1:]
        right += int(((predicted == labels) | (labels == -100)).all(dim=1).sum())
    print(f"Right: {right} of {len(valid)}")
    return right / len(valid)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
