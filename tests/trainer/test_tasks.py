"""The tasks of `data=labelled`, from files to a model that transformers' pipelines use."""

import json
import random
import re

import pytest
import torch
import transformers

from pipetrain import load_config
from pipetrain.launch import launch
from pipetrain.trainer.data_preview import preview_data
from pipetrain.trainer.preview import preview
from tests import support

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc", "##a", "##b", "##c"]
TOKENIZER = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)})
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CLASSES = {
    "token_classification": "BIO",
    "multi_label": "abcdefghi",
    "text_classification": "xy",
    "regression": ["score"],
}
PROBLEMS = {"regression": "regression", "multi_label": "multi_label_classification"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def records(task):
    draw = random.Random(0)
    for at in range(14):
        words = ["".join(draw.choices("abc", k=draw.randint(1, 3))) for _ in range(draw.randint(2, 14))]
        pair = {"sentence1": " ".join(words[:1]), "sentence2": " ".join(words[1:])}
        yield {
            "token_classification": {"tokens": words, "tags": draw.choices("BIO", k=len(words))},
            "regression": pair | {"score": draw.random()},
            "multi_label": {"text": " ".join(words), "labels": sorted({"abcdefghi"[at % 9], draw.choice("abc")})},
            "text_classification": pair | {"label": "xy"[at % 2]},
        }[task]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "cache"))

    def configure(task, *overrides):
        """The base has a head, so that the plain loop starts from the same one."""
        torch.manual_seed(0)
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
        config = transformers.BertConfig(vocab_size=len(WORDS), num_labels=len(CLASSES[task]), **SIZES, **no_dropout)
        auto(task).from_config(config).save_pretrained(tmp_path / "base")
        TOKENIZER.save_pretrained(tmp_path / "base")
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records(task))))
        files = f"data.path={tmp_path / 'a.jsonl'}", "data.shuffle=false", "data.eval_fraction=0.3"
        model = f"model.name={tmp_path / 'base'}", f"model.task={task}"
        return load_config(["data=labelled", *support.DEFAULTS, "launch.timeout=120", *model, *files, *overrides])

    return configure


def auto(task):
    kind = "Token" if task == "token_classification" else "Sequence"
    return getattr(transformers, f"AutoModelFor{kind}Classification")


def plain_collate(task):
    def collate(rows):
        settings, names = {"padding": True, "return_tensors": "pt"}, CLASSES[task]
        if task == "token_classification":
            batch = TOKENIZER([row["tokens"] for row in rows], is_split_into_words=True, **settings)
            labels = torch.full_like(batch.input_ids, -100)
            for at, row in enumerate(rows):
                for word, tag in enumerate(row["tags"]):
                    labels[at, batch.word_ids(at).index(word)] = names.index(tag)
        elif task == "multi_label":
            batch = TOKENIZER([row["text"] for row in rows], **settings)
            labels = torch.tensor([[float(name in row["labels"]) for name in names] for row in rows])
        else:
            batch = TOKENIZER([row["sentence1"] for row in rows], [row["sentence2"] for row in rows], **settings)
            labels = torch.tensor([row["score"] if "score" in row else names.index(row["label"]) for row in rows])
        return {**batch, "labels": labels}

    return collate


@pytest.mark.parametrize(
    ("task", "overrides"),
    [
        ("token_classification", ["train.microbatch_size=3"]),
        slow("regression", ["train.microbatch_size=3", "train.batch_size=7"]),
        slow("multi_label", ["train.microbatch_size=3", "mesh.pp=1", "mesh.dp=2"]),
        slow("text_classification", ["mesh.pp=1", "mesh.tp=2"]),
        slow("token_classification", ["data.packing=true", "mesh.pp=1", "mesh.tp=2"]),
        slow("regression", ["data.packing=true"]),
    ],
)
def test_a_task_trains_as_in_a_plain_loop_and_serves_a_pipeline(configure, tmp_path, task, overrides):
    config, rows, run = configure(task, *overrides), list(records(task)), tmp_path / "run"
    run.mkdir()
    launch(support._train_once, config, run)
    job = support.Scenario(
        lambda: auto(task).from_pretrained(tmp_path / "base"), rows[:10], plain_collate(task), rows[10:]
    )
    ours, saved = support.Result.read(run), auto(task).from_pretrained(run / "model")
    ours.weights = saved.state_dict()
    support.assert_same(ours, support.train_plain(job, config), 1e-3)
    assert list(saved.config.id2label.values()) == list(CLASSES[task])
    if task in PROBLEMS:
        assert saved.config.problem_type == PROBLEMS[task]
        logits = saved(**TOKENIZER("a bc", return_tensors="pt")).logits[0]
        (found,) = transformers.pipeline("text-classification", run / "model")("a bc")
        assert found["score"] == pytest.approx((logits if task == "regression" else logits.sigmoid()).max().item())


@pytest.mark.parametrize("task", [slow("token_classification"), slow("regression"), "multi_label"])
def test_lora_trains_the_head_and_samples_are_grouped(configure, task):
    data, model, plan = preview(configure(task, "model.lora.rank=2", "mesh.pp=1"))
    trained = [name for name, parameter in model.module.named_parameters() if parameter.requires_grad]
    assert data.may_group, plan.notes
    assert {name.split(".")[2] for name in trained if "lora_" not in name} == {"classifier"}
    assert (model.hf_config.problem_type, model.hf_config.num_labels) == (PROBLEMS.get(task), len(CLASSES[task]))


@pytest.mark.slow
@pytest.mark.parametrize("task", CLASSES)
def test_a_plan_needs_no_files(configure, task):
    assert len(preview(configure(task, "data.path=null", "data.seq_len=32"))[2].stages) == 2


@pytest.mark.parametrize(
    ("task", "shown"),
    [("token_classification", r"\+ [abc]/[BIO] "), ("regression", r"\+ score 0\."), ("multi_label", r"\+ classes a")],
)
def test_the_data_command_shows_the_labels(configure, capsys, task, shown):
    preview_data(configure(task)).print()
    assert re.search(shown, capsys.readouterr().out)
