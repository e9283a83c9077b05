import json

import pytest
import tokenizers
import transformers

from tests.models.helpers import LLAMA, VIT, build, custom, hf, save_trained
from tests.models.hf.test_hf import AUTO, stock

SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
BART = {"model_type": "bart", "vocab_size": 300, "d_model": 16} | {
    f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in SIDES.items()
}
PLAIN = ["<unk>", "<s>", "</s>", "<|end|>", "<pad>", *"abcdefgh"]
SHUFFLED = ["<unk>", "a", "b", *PLAIN[1:5], *"cdefgh"]


def tokenizer(tokens):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, []))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **roles)


def special_ids(folder):
    settings = AUTO["causal_lm"].from_pretrained(folder).generation_config
    return settings.bos_token_id, settings.eos_token_id, settings.pad_token_id


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize(
    ("own", "used", "ends", "expected"),
    [
        (PLAIN, PLAIN, (3,), (1, [3, 2], None)),
        (PLAIN, PLAIN, (2,), (1, 2, None)),
        (None, PLAIN, (3,), (1, [3, 2], None)),
        (PLAIN, SHUFFLED, (5,), (3, 5, None)),
        (None, SHUFFLED, (), (3, 4, None)),
        (None, None, (), (1, 2, None)),
    ],
)
def test_it_stops_at_the_trained_end_and_at_its_own_if_that_still_is_one(own, used, ends, expected, lora, tmp_path):
    stock("causal_lm", LLAMA).save_pretrained(tmp_path / "base")
    if own:
        tokenizer(own).save_pretrained(tmp_path / "base")
    add_files = used and tokenizer(used).save_pretrained
    save_trained(build(hf(tmp_path / "base", lora=lora)), tmp_path / "out", add_files=add_files, ends=ends)
    assert special_ids(tmp_path / "out") == expected
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == expected[1]


@pytest.mark.parametrize(("given", "expected"), [({}, (3, 4, 6)), ({"eos_token_id": 9}, (3, 9, 6))])
def test_a_bare_config_gets_the_tokenizers_ids_unless_it_names_its_own(given, expected, tmp_path):
    save_trained(build(hf(config=LLAMA | given)), tmp_path / "out", add_files=tokenizer(SHUFFLED).save_pretrained)
    assert special_ids(tmp_path / "out") == expected
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.eos_token_id, config.pad_token_id) == (expected[1], None)


def test_an_end_token_that_the_user_set_is_kept_beside_the_tokenizers(tmp_path):
    stock("causal_lm", LLAMA).save_pretrained(tmp_path / "base")
    tokenizer(PLAIN).save_pretrained(tmp_path / "base")
    model = build(hf(tmp_path / "base", config={"eos_token_id": [2, 5]}))
    save_trained(model, tmp_path / "out", add_files=tokenizer(SHUFFLED).save_pretrained)
    assert special_ids(tmp_path / "out") == (3, [4, 5], None)


def test_a_forced_end_token_follows_the_tokenizer(tmp_path):
    model = build(hf(task="seq2seq", config=BART))
    save_trained(model, tmp_path / "out", add_files=tokenizer(SHUFFLED).save_pretrained, ends=(4,))
    settings = AUTO["seq2seq"].from_pretrained(tmp_path / "out").generation_config
    assert (settings.eos_token_id, settings.forced_eos_token_id) == (4, 4)
    assert settings.decoder_start_token_id == model.module.config.decoder_start_token_id


@pytest.mark.parametrize("pretrained", [True, False])
def test_settings_in_an_old_config_survive_with_the_users_changes(pretrained, tmp_path):
    stock("seq2seq", BART).save_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").unlink()
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_beams": 5, "no_repeat_ngram_size": 2}))
    changes = {"decoder_start_token_id": 7}
    save_trained(build(hf(tmp_path / "base", task="seq2seq", pretrained=pretrained, config=changes)), tmp_path / "out")
    settings = AUTO["seq2seq"].from_pretrained(tmp_path / "out").generation_config
    assert (settings.num_beams, settings.no_repeat_ngram_size, settings.decoder_start_token_id) == (5, 2, 7)


def with_beams_in_its_config():
    model = stock("causal_lm", LLAMA)
    model.config.num_beams = 3
    return model


def test_settings_that_a_builder_put_in_the_config_are_saved(tmp_path):
    save_trained(build(custom(with_beams_in_its_config)), tmp_path / "out")
    assert AUTO["causal_lm"].from_pretrained(tmp_path / "out").generation_config.num_beams == 3


@pytest.mark.parametrize("own", [False, True])
def test_the_bases_processor_comes_along_unless_the_data_has_its_own(own, tmp_path):
    stock("image_classification", VIT).save_pretrained(tmp_path / "base")
    (tmp_path / "base/processor_config.json").write_text("{}")
    add_files = (lambda folder: (folder / "preprocessor_config.json").write_text("{}")) if own else None
    save_trained(build(hf(tmp_path / "base", task="image_classification")), tmp_path / "out", add_files=add_files)
    assert (tmp_path / "out/processor_config.json").exists() != own
