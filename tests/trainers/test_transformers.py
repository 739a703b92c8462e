"""Batches for real models of `transformers`, and the recipes in docs/language-models.md."""

import copy
import math
import random
import runpy

import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers

import gpuload as gl
from tests.support import ROOT, recipe, refused, write

VOCABULARY = 50
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {"llama": {"intermediate_size": 32}, "qwen3": {"intermediate_size": 32, "num_key_value_heads": 1}, "gpt2": {}}


def make_model(name="llama", attention="sdpa"):
    """Its weights are large, so that a token that attends to another example changes the loss plainly."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, initializer_range=0.3, **SIZES, **CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def total_loss(model, batches):
    with torch.no_grad():
        return sum(model(**batch, num_items_in_batch=1).loss.item() for batch in batches)


def one_by_one(rows, labels="labels"):
    return [{"input_ids": torch.tensor([row["input_ids"]]), "labels": torch.tensor([row[labels]])} for row in rows]


@pytest.fixture(scope="module")
def rows():
    rng, rows = random.Random(0), []
    for _ in range(24):
        tokens = [rng.randrange(VOCABULARY) for _ in range(rng.randint(2, 14))]
        mask = [position >= rng.choice([0, len(tokens) // 2]) for position in range(len(tokens))]
        labels = [token if is_learnt else -100 for token, is_learnt in zip(tokens, mask, strict=True)]
        rows.append({"input_ids": tokens, "labels": labels, "loss_mask": mask, "attention_mask": [1] * len(tokens)})
    return rows


@pytest.fixture
def chats(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "chats", pa.Table.from_pylist(rows), 10)


def loader_of(chats, how, names):
    options = {"collate": gl.transformers_inputs, "shuffle": True}
    if how == "packed":
        return gl.Loader(gl.Packed(chats, names, 32, whole=True, pad=3), 3, **options)
    if how == "buckets":
        return gl.Loader(gl.Buckets(chats, "input_ids", 64, multiple_of=4), columns=names, **options)
    return gl.Loader(chats, 8, columns={name: gl.Padded(name, side=how) for name in names}, **options)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_of_a_batch_is_that_of_its_examples_one_by_one(chats, rows, name, attention):
    model = make_model(name, attention)
    expected = pytest.approx(total_loss(model, one_by_one(rows)), rel=1e-5)
    for how in "packed", "buckets", "left", "right":
        assert total_loss(model, loader_of(chats, how, ["input_ids", "labels"])) == expected, how
    leaky = (batch | {"position_ids": None} for batch in loader_of(chats, "packed", ["input_ids", "labels"]))
    assert total_loss(model, leaky) != expected


@pytest.mark.parametrize("how", ["packed", "buckets", "left", "right"])
def test_labels_may_come_from_the_tokens_and_a_mask(chats, rows, how):
    model = make_model()
    for names, labels in (["input_ids", "loss_mask"], "labels"), (["input_ids", "attention_mask"], "input_ids"):
        expected = total_loss(model, one_by_one(rows, labels))
        assert total_loss(model, loader_of(chats, how, names)) == pytest.approx(expected, rel=1e-5)


def test_the_parts_of_cut_documents_are_kept_apart(chats):
    model, source = make_model(), gl.Packed(chats, "input_ids", 16, positions="position_ids", cu_seqlens="cu_seqlens")
    (plain,) = gl.Loader(source, 99)
    parts = plain["input_ids"].flatten().split(plain["cu_seqlens"].cu_seqlens.diff().tolist())
    expected = total_loss(model, one_by_one([{"input_ids": part.tolist()} for part in parts], "input_ids"))
    (batch,) = gl.Loader(source, 99, collate=gl.transformers_inputs)
    assert total_loss(model, [batch]) == pytest.approx(expected, rel=1e-5)
    assert batch["cu_seq_lens_k"].diff().tolist() == list(map(len, parts))
    assert batch["seq_idx"].flatten().bincount().tolist() == list(map(len, parts))
    assert batch["max_length_q"] == max(map(len, parts))


def test_padding_that_was_stored_in_the_lists_is_not_learnt(tmp_path):
    padded = {"input_ids": [[7, 8, 9, 0], [0, 0, 5, 6]], "attention_mask": [[1, 1, 1, 0], [0, 0, 1, 1]]}
    data, names, model = gl.Dataset(write(tmp_path, padded)), list(padded), make_model()
    alone = one_by_one([{"input_ids": [7, 8, 9]}, {"input_ids": [5, 6]}], "input_ids")
    assert total_loss(model, loader_of(data, "buckets", names)) == pytest.approx(total_loss(model, alone), rel=1e-5)
    packed = loader_of(data.filter([("id", "=", 0)]), "packed", names)
    assert total_loss(model, packed) == pytest.approx(total_loss(model, alone[:1]), rel=1e-5)
    with refused(ValueError, "has a 0 before a 1.*use Buckets"):
        list(loader_of(data, "packed", names))


@pytest.mark.parametrize("how", ["buckets", "left"])
def test_a_batch_of_empty_lists_adds_nothing_to_the_loss(tmp_path, how):
    empty = pa.array([[], None], pa.list_(pa.int32()))
    path = write(tmp_path, {"input_ids": empty, "labels": empty})
    assert total_loss(make_model(), loader_of(path, how, ["input_ids", "labels"])) == 0


def test_a_classifier_and_a_translator_get_their_own_labels(tmp_path):
    source, target = [[5, 6, 7], [8], [9, 4]], [[3], [4, 5, 6, 7], [8, 9]]
    buckets = gl.Buckets(write(tmp_path, {"input_ids": source, "target": target, "label": [1, 0, 1]}), "input_ids", 99)
    torch.manual_seed(0)
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, intermediate_size=32)).eval()
    (batch,) = gl.Loader(buckets, columns=["input_ids", "label"], collate=gl.transformers_inputs)
    alone = [bert(torch.tensor([ids]), labels=torch.tensor([n])).loss for ids, n in zip(source, [1, 0, 1], strict=True)]
    assert bert(**batch).loss.item() == pytest.approx(sum(alone).item() / 3)
    (batch,) = gl.Loader(
        buckets, columns={"input_ids": "input_ids", "labels": "target"}, collate=gl.transformers_inputs
    )
    assert batch["labels"].tolist() == [own + [-100] * (4 - len(own)) for own in target]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["labels"], "needs the output 'input_ids'"),
        (["input_ids"], "'input_ids' is ragged"),
        ({"input_ids": "id"}, "cannot tell where the examples"),
        ({"input_ids": gl.Padded("input_ids", side="left"), "labels": gl.Padded("labels")}, "on different sides"),
        ({"input_ids": gl.Padded("input_ids", max_length=2), "loss_mask": gl.Padded("loss_mask")}, "cut both alike"),
        ({"input_ids": gl.Padded("input_ids", length=20), "attention_mask": gl.Padded("attention_mask")}, "alike"),
    ],
)
def test_a_batch_that_would_mislead_a_model_is_refused(chats, columns, message):
    with refused(Exception, message):
        next(iter(gl.Loader(chats, 8, columns=columns, collate=gl.transformers_inputs)))


def run_recipe(title, **names):
    exec(recipe("language-models.md", title), names := {"gl": gl, "torch": torch} | names)
    return names


def test_the_recipes_for_fine_tuning_and_evaluation(chats, rows):
    model, labels = make_model(), sum(label != -100 for row in rows for label in row["labels"][1:])
    before = run_recipe("Evaluation", model=model)["perplexity"]
    assert before == pytest.approx(math.exp(total_loss(model, one_by_one(rows)) / labels), rel=1e-5)
    run_recipe("Supervised fine-tuning", model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01))
    assert run_recipe("Evaluation", model=model)["perplexity"] < 0.7 * before


def test_the_recipe_for_preference_pairs(chats, rows, tmp_path):
    prompts = [row["input_ids"] for row in rows]
    pairs = {"chosen": [[*own, 1] for own in prompts], "rejected": [[*own, 2, 2] for own in prompts]}
    write(tmp_path / "pairs", pairs | {"prompt_length": list(map(len, prompts))})
    reference = copy.deepcopy(model := make_model())
    names = run_recipe(
        "Preference pairs", model=model, reference=reference, optimizer=torch.optim.Adam(model.parameters())
    )
    assert names["batch"]["input_ids"].shape == (48, 16)

    def answer_loss(tokens, prompt):
        labels = [-100] * len(prompt) + tokens[len(prompt) :]
        return total_loss(reference, one_by_one([{"input_ids": tokens, "labels": labels}]))

    expected = [answer_loss([*own, 2, 2], own) - answer_loss([*own, 1], own) for own in prompts]
    assert names["before"].tolist() == pytest.approx(expected, abs=1e-4)
    assert names["preference"](model, names["batch"]).mean() > names["before"].mean() + 0.1


def test_the_recipe_for_hugging_faces_collators(chats, rows):
    words = tokenizers.models.WordLevel({str(number): number for number in range(VOCABULARY)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="1")
    examples = [{name: row[name] for name in ("input_ids", "labels")} for row in rows[:8]]
    for collator in transformers.DataCollatorForSeq2Seq(tokenizer), transformers.DataCollatorWithFlattening():
        batch = next(iter(run_recipe("Hugging Face's own collators", collator=collator)["loader"]))
        torch.testing.assert_close(dict(batch), dict(collator(examples)))


def test_the_example_learns_to_add(tmp_path):
    torch.manual_seed(0)
    assert runpy.run_path(str(ROOT / "examples/fine_tune.py"))["main"](tmp_path) > 0.95
