import json

import pytest
import torch
import transformers

from pipetrain.config.schema import DataConfig, ModelConfig
from pipetrain.data import SourceContext
from pipetrain.data.collate import Pad
from pipetrain.data.tokenizers.choice import choose_tokenizer, known_tokenizer
from pipetrain.data.tokenizers.tokenizer import Bytes, Characters, Pretrained
from pipetrain.models.hf.saved_files import keep_tokenizer_class
from pipetrain.utils.errors import RefusedError

TEXT = "Hello  wörld, ă e\u0301 日本 🙂\r\n\t."
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def choose(pretrained=(), tokenizer="auto", **model):
    context = SourceContext(DataConfig(tokenizer=tokenizer), ModelConfig(**model), pretrained=lambda: pretrained)
    return choose_tokenizer(context, [], [], [])


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3_5", "t5"])
@pytest.mark.parametrize("tokenizer", [Bytes(), Characters(set(TEXT), specials=True)], ids=["bytes", "char"])
def test_autotokenizer_reads_our_tokenizers_whatever_the_family(write, tokenizer, family):
    first, second = (write(f"{name}/config.json", json.dumps({"model_type": family})).parent for name in "ab")
    tokenizer.save(first)
    choose(tokenizer=str(first)).save(second)
    ids = tokenizer.encode([TEXT])[0].tolist()
    for folder in (first, second):
        keep_tokenizer_class(folder)
        opened = transformers.AutoTokenizer.from_pretrained(folder)
        assert opened(TEXT)["input_ids"] == ids
        assert opened.decode([*ids, tokenizer.eos_id], skip_special_tokens=True) == TEXT
        assert (len(opened), opened.eos_token_id) == (tokenizer.vocab_size, tokenizer.eos_id)


def test_a_stray_byte_spoils_no_other_text_when_decoded(tmp_path):
    Bytes().save(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).decode(list(b"ab\xc3cd")) == "ab\ufffdcd"


def translator(**languages):
    vocabulary = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *LETTERS])}
    return transformers.NllbTokenizer(vocab=vocabulary, merges=[], **languages)


def test_targets_get_the_target_language(load, write, tmp_path):
    path = write("a.tsv", "source\ttarget\nthe cat\tle chat\n")
    for language in ("fra_Latn", "deu_Latn"):  # the second must not come from the first's cache
        made = translator(src_lang="eng_Latn", tgt_lang=language)
        made.save_pretrained(tmp_path / "made")
        sample = load("instruct", path, task="seq2seq", tokenizer=str(tmp_path / "made")).train[0]
        wanted = made("the cat", text_target="le chat")
        assert made.convert_tokens_to_ids(language) in wanted["labels"]
        assert (sample["input_ids"].tolist(), sample["labels"].tolist()) == (wanted["input_ids"], wanted["labels"])


def test_the_fingerprint_of_a_tokenizer_in_python_covers_its_settings_and_not_its_place(write):
    def fingerprint(folder, **settings):
        vocabulary = write(f"{folder}/vocab.txt", "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]))
        return Pretrained("made", transformers.BertJapaneseTokenizer(vocabulary, **settings)).fingerprint

    assert fingerprint("a") == fingerprint("b") != fingerprint("a", do_lower_case=True)


def test_a_built_model_gets_the_tokenizer_of_its_pretrained_parts(write, word_tokenizer):
    first, same, other = word_tokenizer("a"), word_tokenizer("b"), word_tokenizer("c", letters="xyz")
    vision = str(write("vision/config.json", '{"model_type": "vit"}').parent)
    assert choose((vision, first, same), kind="custom").encode(["a b"])[0].tolist() == [5, 6]
    assert known_tokenizer(DataConfig(), ModelConfig(kind="custom"), (vision,)) is None
    with pytest.raises(RefusedError, match=r"tokenizers differ.*data\.tokenizer="):
        choose((first, other), kind="custom")


def test_a_pretrained_vocabulary_of_subwords_is_not_read_as_bytes(write):
    folder = str(write("model/config.json", '{"model_type": "gpt2", "vocab_size": 50257}').parent)
    for arguments in ({"name": folder}, {"pretrained": (folder,), "kind": "custom"}):
        with pytest.raises(RefusedError, match=r"50,257 tokens.*data\.tokenizer=bytes"):
            choose(**arguments)
    assert (
        choose_tokenizer(SourceContext(DataConfig(), ModelConfig(name=folder, pretrained=False)), [], [], []).name
        == "bytes"
    )


SIZES = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 2, "eos_token_id": 3},
    "bert": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "xlnet": {"d_model": 8, "d_inner": 8, "n_layer": 1, "n_head": 1},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "task", "builder"),
    [
        ("gpt2", "causal_lm", "AutoModelForCausalLM"),
        ("bart", "seq2seq", "AutoModelForSeq2SeqLM"),
        *(
            (family, "text_classification", "AutoModelForSequenceClassification")
            for family in ("gpt2", "bert", "xlnet")
        ),
    ],
)
def test_padding_leaves_each_sample_the_loss_that_it_has_alone(word_tokenizer, family, task, builder, side):
    torch.manual_seed(0)
    folder = word_tokenizer(padding_side=side)
    spread = {"init_std" if family == "bart" else "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(family, vocab_size=31, pad_token_id=0, **SIZES[family], **spread)
    config.save_pretrained(folder)
    model, tokenizer = getattr(transformers, builder).from_config(config).eval(), choose(name=folder, task=task)
    rows = [torch.randint(5, 31, (length,)) for length in (3, 9, 17)]
    labels = {"causal_lm": rows, "seq2seq": rows[::-1], "text_classification": torch.tensor([0, 1, 1])}[task]
    samples = [{"input_ids": row, "labels": label} for row, label in zip(rows, labels)]
    weights = torch.tensor([label.numel() - (task == "causal_lm") for label in labels])
    alone = torch.stack([model(**{key: value[None] for key, value in one.items()}).loss for one in samples])
    batch = Pad(tokenizer.padding_id(), None, left=tokenizer.pads_left)(samples)
    assert batch["input_ids"].shape == (3, 32)
    torch.testing.assert_close(model(**batch).loss, (alone * weights).sum() / weights.sum())


def test_a_classifier_of_ones_own_is_padded_on_its_tokenizers_side(word_tokenizer):
    tokenizer = choose(tokenizer=word_tokenizer(padding_side="left"), kind="custom", task="text_classification")
    sample = {"input_ids": torch.tensor([5, 6]), "token_type_ids": torch.tensor([0, 1]), "labels": torch.tensor(1)}
    batch = Pad(9, 3, left=tokenizer.pads_left)([sample])
    assert {key: value.tolist() for key, value in batch.items()} == {
        "input_ids": [[9, 5, 6]],
        "attention_mask": [[0, 1, 1]],
        "token_type_ids": [[0, 0, 1]],
        "labels": [1],
    }
