"""Under torchrun, run the docs' recipes, unbroken and from checkpoints, and note each step: recipes.py DATA OUT."""

import json
import math
import re
import sys
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
import transformers

import gpuload as gl

PAGE = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
RECIPES = dict(re.findall(r"## ([^\n]+)\n.*?```py\n(.*?)```", PAGE, re.DOTALL))
ENDLESS = "Hugging Face's Trainer, endless"
RECIPES[ENDLESS] = RECIPES["Hugging Face's Trainer"]
# An epoch has 6 batches. Hugging Face's Trainer takes them in steps of 4 and 2.
RESUMED = {"Accelerate": [8, 12], "Hugging Face's Trainer": [3, 4], "torch.distributed.checkpoint": [8, 12]}
RESUMED[ENDLESS] = [2]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": (self.weight * id / 100 - 0.3).square().mean()}


def train(recipe, data, folder, checkpoint):
    model = own = Model()
    if recipe == "torch.distributed.checkpoint":
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_step(batch):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    options = {"num_train_epochs": 3, "save_steps": 1, "gradient_accumulation_steps": 4, "learning_rate": 0.1}
    if recipe == ENDLESS:
        options |= {"max_steps": 6, "gradient_accumulation_steps": 3}
    names = {
        "loader": gl.Loader(data, 10, shuffle=True, shuffle_window=20, steps=math.inf if recipe == ENDLESS else None),
        "time_to_save": lambda: not checkpoint and len(own.seen) % 4 == 0,
        "next_folder": lambda: str(folder / f"checkpoint-{len(own.seen)}"),
        "arguments": transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **options),
    }
    exec(RECIPES[recipe], {"accelerate": accelerate, "transformers": transformers} | locals() | names)
    dist.barrier()
    return {"seen": own.seen, "weight": own.weight.item()}


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    results = {}
    for number, (recipe, steps) in enumerate(RESUMED.items()):
        results[recipe] = [train(recipe, data, out / str(number), None)]
        for step in steps:
            results[recipe].append(train(recipe, data, out / "again", str(out / f"{number}/checkpoint-{step}")))
    (out / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
