from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn

from pipetrain.config.schema import LoraConfig, ModelConfig
from pipetrain.launch import launch
from tests import families
from tests.support import Result, Scenario, assert_equals_plain, assert_same, train_plain


def stock(kind, config):
    return getattr(transformers, f"AutoModelFor{kind}").from_config(transformers.AutoConfig.for_model(**config))


FAMILIES = {
    "gpt2": (partial(stock, "CausalLM", families.GPT2), "next token"),
    "llama": (partial(stock, "CausalLM", families.LLAMA), "next token"),
    "mixtral": (partial(stock, "CausalLM", families.MIXTRAL), "next token"),
    "bert_masked": (partial(stock, "MaskedLM", families.BERT), "masked"),
    "bert_classifier": (partial(stock, "SequenceClassification", {**families.BERT, "num_labels": 3}), "labelled text"),
    "t5": (partial(stock, "Seq2SeqLM", families.T5), "translation"),
    "vit": (partial(stock, "ImageClassification", families.VIT), "labelled image"),
    "resnet": (partial(stock, "ImageClassification", families.RESNET), "labelled image"),
    "unet": (families.UNet, "segmented image"),
    "lora": (families.lora_llama, "next token"),
    "sequential": (families.sequential, "features"),
}


# At pp=4, CI takes those whose values skip stages.
LONGER = [pytest.param(name, 4, marks=() if name == "unet" else pytest.mark.slow) for name in FAMILIES]


@pytest.mark.parametrize(("family", "pp"), [*((name, 2) for name in FAMILIES), *LONGER])
def test_an_unedited_model_trains_as_in_plain_pytorch(family, pp, tmp_path):
    model, kind = FAMILIES[family]
    loss = nn.CrossEntropyLoss() if kind == "features" else None
    samples = families.samples(kind)
    held_out = samples[:4] if pp == 2 else None
    assert_equals_plain(tmp_path, model, samples, f"mesh.pp={pp}", loss=loss, eval_samples=held_out)


@pytest.mark.parametrize("rank", [None, 2], ids=["whole", "lora"])
def test_fine_tuning_a_folder_equals_plain_pytorch_and_the_result_opens(rank, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    stock("CausalLM", families.GPT2).bfloat16().save_pretrained(base, max_shard_size="8KB")
    open_model = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)

    def plain_model():
        settings = peft.LoraConfig(r=rank or 1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return peft.get_peft_model(open_model(base), settings) if rank else open_model(base)

    job = Scenario(plain_model, families.samples("next token"))
    config = job.config()
    config.model = ModelConfig(name=str(base), lora=LoraConfig(rank=rank))
    config.data.train = {"_target_": "tests.families.samples", "kind": "next token"}
    run.mkdir()
    launch("pipetrain.trainer.loop.train", config, run)
    plain = train_plain(job, config)
    assert_same(Result.read(run), plain, 1e-3)
    opened = peft.PeftModel.from_pretrained(open_model(base), run / "model") if rank else open_model(run / "model")
    torch.testing.assert_close(dict(opened.state_dict()), plain.weights)
