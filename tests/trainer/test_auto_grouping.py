import json
import random

import pytest

from pipetrain import load_config
from pipetrain.launch import launch
from pipetrain.trainer import loop
from pipetrain.trainer.preview import preview
from tests import families
from tests.support import Result

LLAMA = {**families.LLAMA, "num_hidden_layers": 1}
STRETCHING = {**LLAMA, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
FNET = {"model_type": "fnet", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
XLNET = {"model_type": "xlnet", "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "d_head": 8}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "cache"))
    draw = random.Random(0)
    texts = ["".join(draw.choices("abc", k=draw.randint(2, 60))) for _ in range(24)]
    records = {
        "instruct": [{"prompt": f"{text[:9]}?", "response": text} for text in texts],
        "labelled": [{"text": text, "label": len(text) % 2} for text in texts],
    }

    def configure(model, task, *overrides):
        data = {"kind": "labelled" if task == "text_classification" else "instruct", "path": "rows.jsonl"}
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records[data["kind"]])))
        model = {"kind": "hf", "task": task, "pretrained": False, "config": {**model, "vocab_size": 256}}
        (tmp_path / "job.yaml").write_text(json.dumps({"model": model, "data": data, "mesh": {"pp": 1}}))
        return load_config([f"recipe={tmp_path / 'job.yaml'}", *overrides])

    return configure


@pytest.mark.parametrize(
    ("model", "task", "overrides", "obstacle"),
    [
        (LLAMA, "causal_lm", [], None),
        slow(families.BERT, "text_classification", [], None),
        slow(families.T5, "seq2seq", [], None),
        slow(families.MIXTRAL, "causal_lm", [], "more than one mean"),
        slow(STRETCHING, "causal_lm", [], "the padded length"),
        (FNET, "text_classification", [], "padding or other rows"),
        slow(XLNET, "text_classification", [], "on the left"),
        (LLAMA, "causal_lm", ["train.loss_weight=samples"], "own denominator"),
        slow(LLAMA, "causal_lm", ["log.outputs=[loss]"], "log.outputs"),
    ],
)
def test_auto_groups_only_where_the_result_stays(configure, model, task, overrides, obstacle):
    data, _, plan = preview(configure(model, task, *overrides))
    assert data.may_group == (obstacle is None)
    assert any((obstacle or "samples are grouped") in note for note in plan.notes)


@pytest.mark.slow
def test_auto_saves_padding_and_leaves_the_result(configure, tmp_path):
    results = []
    for choice in ("auto", "false"):
        settings = "optim=sgd", "optim.lr=0.1", "mesh.dp=2", f"train.group_by_length={choice}"
        (tmp_path / choice).mkdir()
        launch(loop.train, configure(LLAMA, "causal_lm", *settings), tmp_path / choice)
        results.append(Result.read(tmp_path / choice))
        state = json.loads((tmp_path / choice / "checkpoints/step_2/index.json").read_text())["state"]
        assert state["position"].get("grouped", False) == (choice == "auto")
    for grouped, plain in zip(*(result.metrics for result in results), strict=True):
        assert [grouped["loss"], grouped["grad_norm"]] == pytest.approx([plain["loss"], plain["grad_norm"]], rel=1e-4)
