"""Each objective as a user would write it into a model's forward, for the plain loop to train."""

import copy
from dataclasses import replace

import torch
from torch.nn import functional

from tests.support import assert_same, train_plain
from tests.toys import pad, tokens


def pairs(count=16):
    """Rows of uneven length, in which the last few tokens count."""
    rows = tokens(2 * count, length=[9, 5, 12, 7, 6], counted=[3, 1, 4])
    rows = [row | {"labels": row["input_ids"].masked_fill(row["labels"] < 0, -100)} for row in rows]
    return [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(rows[::2], rows[1::2])]


def pad_pairs(samples):
    return pad([sample[side] for side in ("chosen", "rejected") for sample in samples])


def answer_log_probs(forward, input_ids, attention_mask, labels):
    log_probs = forward(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1].float().log_softmax(-1)
    picked = log_probs.gather(2, input_ids[:, 1:, None])[..., 0]
    return (picked * (labels[:, 1:] != -100)).sum(1)


def with_dpo(build, beta=0.1, reference=None):
    def built():
        model = build()
        frozen, forward = (reference() if reference else copy.deepcopy(model)).eval(), model.forward

        def loss(**batch):
            model.eval()  # no dropout
            with torch.no_grad():
                start = answer_log_probs(frozen, **batch)
            chosen, rejected = (answer_log_probs(forward, **batch) - start).chunk(2)
            return -functional.logsigmoid(beta * (chosen - rejected)).mean()

        model.forward = loss
        return model

    return built


def with_teacher(build, teacher, temperature=1.0, alpha=0.5, shift=1):
    def built():
        model = build()
        frozen, forward = teacher().eval(), model.forward

        def loss(**batch):
            output, labels = forward(**batch), batch["labels"]
            with torch.no_grad():
                theirs = frozen(**batch | {"labels": None}).logits
            ours = output.logits
            if shift:
                ours, theirs, labels = ours[:, :-1], theirs[:, :-1], labels[:, 1:]
            soft, taught = (
                functional.log_softmax(at[labels != -100].float() / temperature, -1) for at in (ours, theirs)
            )
            kl = functional.kl_div(soft, taught, reduction="batchmean", log_target=True)
            entropy = -ours[labels != -100].float().log_softmax(-1).gather(1, labels[labels != -100][:, None]).mean()
            return output.loss + alpha * (temperature**2 * kl - entropy)  # so any auxiliary loss stays whole

        model.forward = loss
        return model

    return built


def assert_trains_as(run_dir, job, plain_model, *overrides):
    config = job.config(*overrides)
    ours, plain = job.train(run_dir, *overrides), train_plain(replace(job, model=plain_model), config)
    if not ours.weights.keys() <= plain.weights.keys():  # the names are those of save_pretrained
        ours.weights = type(job.model()).from_pretrained(run_dir / "model").state_dict()
    assert_same(ours, plain, 1e-3 if config.amp.kind == "fp32" else 5e-2)
    return ours
