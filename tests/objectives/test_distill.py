from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn import functional

from pipetrain.data.tokenizers.tokenizer import Bytes, Characters
from pipetrain.objectives.distill import Distill
from pipetrain.objectives.model_loss import ModelLoss
from pipetrain.schedule import predict
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.torch_private import tracing
from tests import families
from tests.objectives.plain import assert_trains_as, with_teacher
from tests.support import Scenario
from tests.toys import TinyLM, llama, pad, tokens

slow = partial(pytest.param, marks=pytest.mark.slow)
DISTILL = "objective=distill", "objective.temperature=2", "objective.alpha=0.7"
GEMMA = families.LLAMA | {"model_type": "gemma2", "head_dim": 4, "final_logit_softcapping": 2.0}
MODELS = {
    "few words": llama,
    "llama": partial(llama, vocab_size=1100),
    "soft cap": partial(families.lively, GEMMA, vocab_size=1100),
    "own code": lambda **settings: llama(vocab_size=1100, **settings) if settings else Slicing(1100),
    "experts": partial(families.lively, families.MIXTRAL, vocab_size=1100),
}


def teacher_of(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        return MODELS[name](num_hidden_layers=3, hidden_size=48, attention_dropout=0.5)


def teacher(name):
    return f"objective.teacher={{_target_:tests.objectives.test_distill.teacher_of,name:'{name}'}}"


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("soft cap", "mesh.pp=2"),
        pytest.param("llama", "mesh.pp=1 mesh.dp=2 mesh.zero=2", marks=pytest.mark.slow),
        slow("few words", "mesh.pp=2"),
        slow("own code", "mesh.pp=2"),
        slow("own code", "mesh.pp=2 data.packing=true"),
        slow("experts", "mesh.pp=2"),
        slow("llama", "mesh.pp=2 mesh.dp=2 mesh.zero=3"),
        slow("llama", "mesh.pp=2 mesh.tp=2"),
        slow("llama", "mesh.pp=2 pipeline.schedule=zb_v pipeline.recompute=full"),
        slow("llama", "mesh.pp=2 amp=fp16 amp.init_scale=256"),
        slow("llama", "mesh.pp=2 amp=bf16 amp.level=O2"),
    ],
)
def test_equals_a_plain_loop(tmp_path, name, layout):
    """Answers of 1 and 15 tokens, and microbatches of 2 and 1, must make one mean."""
    samples = tokens(11, length=[16, 5, 20], counted=[15, 1, 1, 4])
    job, plain = (
        Scenario(MODELS[name], samples, pad, samples[:3]),
        with_teacher(MODELS[name], partial(teacher_of, name), 2, 0.7),
    )
    line = assert_trains_as(tmp_path, job, plain, *DISTILL, teacher(name), *layout.split()).metrics[0]
    if name != "experts":
        assert line["loss"] == pytest.approx(0.7 * 4 * line["kl"] + 0.3 * line["cross_entropy"], rel=1e-3)


def test_the_teacher_is_on_every_stage_and_no_two_sets_of_logits_exist():
    words, rows = 20_000, 2 * 256
    target = "objective.teacher={_target_:tests.toys.llama,vocab_size:20000,num_hidden_layers:4}"
    job = Scenario(partial(llama, vocab_size=words), tokens(8, length=256), pad)
    plan = job.plan(*DISTILL, target, "pipeline.split=[model.layers.1]")
    layers = [
        {name.split(".")[3] for name in at.parameters if name.startswith("teacher.model.layers")} for at in plan.stages
    ]
    assert layers[0] >= {"0", "1"} and layers[1] >= {"2", "3"} and len(layers[0] & layers[1]) <= 1
    memory = predict(plan).memory[1]
    assert memory.activations + memory.working < 1.9 * rows * words * 4


class Scored(TinyLM):
    """A head of the user's own, with what it does to the logits on their way to the loss."""

    def __init__(self, tail):
        super().__init__(layers=1, vocabulary=1100)
        self.tail, self.bias = tail, torch.nn.Parameter(torch.randn(1100))

    def score(self, x, labels):
        logits = TAILS[self.tail](self.head(x), self.bias)
        return functional.cross_entropy(logits.reshape(-1, 1100), labels[:, -logits.shape[1] :].flatten())


def banning(logits, _):
    logits[..., :1] = -torch.inf
    return logits


TAILS = {
    "shifted": lambda logits, _: logits[:, :-1].contiguous(),
    "scaled": lambda logits, bias: (logits + bias) * 0.5,
    "changed in place": banning,
    "by position": lambda logits, _: logits * torch.arange(1, 10)[:, None],
}


@pytest.mark.parametrize("tail", TAILS)
def test_the_blocks_have_the_gradient_of_the_whole_logits(tail):
    torch.manual_seed(0)
    model, taught, batch = Scored(tail), Scored(tail).requires_grad_(False), pad(tokens(3, 9, [4, 1]), mask=False)
    distill = Distill(ModelLoss(None, "labels", "auto", ()), "", temperature=2, alpha=0.7)
    with tracing():
        loss = distill(model, batch, taught)["loss"]
    assert bool(distill.notes) == (tail in ("changed in place", "by position"))

    ours, theirs = (TAILS[tail](each.head(each.hidden(batch["input_ids"])), each.bias) for each in (model, taught))
    counted = batch["labels"][:, -ours.shape[1] :] != -100
    words = slice(tail == "changed in place", None)
    soft = [(at[counted][:, words] / 2).log_softmax(1) for at in (ours, theirs)]
    expected = 0.7 * 4 * functional.kl_div(*soft, reduction="batchmean", log_target=True) + 0.3 * model(**batch)
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(each, [model.head.weight, model.embed.weight]) for each in (loss, expected)]
    torch.testing.assert_close(*gradients)


class Slicing(TinyLM):
    """Shifts as most hand-written models do."""

    def __init__(self, vocabulary, time_first=False, has_loss=True):
        super().__init__(layers=2, vocabulary=vocabulary)
        self.time_first, self.has_loss = time_first, has_loss

    def forward(self, input_ids, labels=None, attention_mask=None):
        logits = self.head(self.hidden(input_ids))
        if labels is None or not self.has_loss:
            return SimpleNamespace(logits=logits)
        scores, labels = (at.transpose(0, 1) if self.time_first else at for at in (logits[:, :-1], labels[:, 1:]))
        return SimpleNamespace(logits=logits, loss=functional.cross_entropy(scores.flatten(0, 1), labels.flatten()))


@pytest.mark.parametrize("words", [32, 1100])
@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_slices_its_logits_lines_up_with_one_that_pads_its_labels(words, order):
    model, taught = (Slicing(words), llama(vocab_size=words))[::order]
    batch, distill = pad(tokens(3, [9, 6], [4, 1])), Distill(ModelLoss(None, "labels", "auto", ()), "", 2, 0.7)
    with tracing():
        loss = distill(model, batch, taught)["loss"]
    torch.testing.assert_close(loss, with_teacher(lambda: model, lambda: taught, 2, 0.7)()(**batch))
    assert not distill.notes


def test_a_teacher_whose_positions_are_unknown_or_in_another_order_is_refused():
    batch, distill = pad(tokens(3, 9)), Distill(ModelLoss(None, "labels", "auto", ()), "", 2, 0.7)
    with pytest.raises(RuntimeError, match="same positions in the same order"):
        distill(llama(), batch, Slicing(32, time_first=True))
    with pytest.raises(RefusedError, match="teacher computes no cross-entropy"):
        distill(llama(), batch, Slicing(32, has_loss=False))


def classifier():
    settings = transformers.AutoConfig.for_model(**families.BERT, num_labels=families.CLASSES)
    return transformers.AutoModelForSequenceClassification.from_config(settings)


def test_the_named_teacher_of_a_users_model_is_opened_for_the_task_that_it_was_saved_for(tmp_path):
    classifier().save_pretrained(tmp_path)
    plan = Scenario(classifier, families.samples("labelled text")).plan(*DISTILL, f"objective.teacher={tmp_path}")
    assert "teacher.classifier.weight" in plan.stages[1].parameters


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    job = Scenario(partial(llama, vocab_size=256), tokens(), pad)
    with pytest.raises(RefusedError, match="its vocabulary has 32 ids, the model's 256"):
        job.plan(*DISTILL, "objective.teacher={_target_:tests.toys.llama}")
    with pytest.raises(RefusedError, match="predicts 40 tokens or classes, and the model 32"):
        Scenario(TinyLM, tokens()).plan(*DISTILL, "objective.teacher={_target_:tests.toys.TinyLM,vocabulary:40}")
    job.model().save_pretrained(tmp_path / "teacher")
    Characters("abc", True).save(tmp_path / "teacher")
    (tmp_path / "words").mkdir()
    Bytes().save(tmp_path / "words")
    with pytest.raises(RefusedError, match="in its vocabulary token 1 is 'b'"):
        job.plan(*DISTILL, f"objective.teacher={tmp_path / 'teacher'}", f"data.tokenizer={tmp_path / 'words'}")
