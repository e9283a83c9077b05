import csv
import json
import random

import pytest

from pipetrain.utils.errors import RefusedError

TEMPLATE = (
    "[CLS] {% for m in messages %}{{ m.role[0] }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)


def turns(*texts, first=0):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts, first)]


def answer(*texts):
    return turns(*texts, first=1)


def sharegpt(given):
    return [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in given]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def rows(data):
    """Each row of all the pairs in one microbatch: its ids, and those that count."""
    batch = data.collate([data.train[index] for index in range(len(data.train))])
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    return [(ids[mask == 1].tolist(), labels[labels != -100].tolist()) for ids, mask, labels in zip(*batch.values())]


def as_bytes(data):
    return [tuple(map(bytes, row)) for row in rows(data)]


EARLIER = turns("h", "i", "q")
WHOLE = {"chosen": EARLIER + answer("y e s"), "rejected": EARLIER + answer("y o")}
TEXTS = {"chosen": "y e s", "rejected": "y o"}
FORMS = {
    "conversational": {"prompt": EARLIER, "chosen": answer("y e s"), "rejected": answer("y o")},
    "turns and texts": {"prompt": EARLIER, **TEXTS},
    "implicit": WHOLE,
    "a text beside whole conversations": {"prompt": "h", **WHOLE, "messages": WHOLE["chosen"]},
    "turns beside whole conversations": {"prompt": EARLIER, **WHOLE},
    "transcripts": {
        side: f"\n\nHuman: h\n\nAssistant: i\n\nHuman: q\n\nAssistant: {text}" for side, text in TEXTS.items()
    },
    "sharegpt": {"conversations": sharegpt(EARLIER)} | {side: sharegpt(answer(t))[0] for side, t in TEXTS.items()},
    "alpaca": {"instruction": "q", "input": "", "history": [["h", "i"]], **TEXTS},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_templates_ids_and_only_the_last_answer_counts(load, write, word_tokenizer, form):
    from transformers import AutoTokenizer

    path, folder = write("a.jsonl", lines(FORMS[form])), word_tokenizer(chat_template=TEMPLATE)
    assert as_bytes(load("preference", path)) == [(b"h\ni\3q\ny e s\3", b"y e s\3"), (b"h\ni\3q\ny o\3", b"y o\3")]
    made = AutoTokenizer.from_pretrained(folder)
    assert rows(load("preference", path, tokenizer=folder)) == [
        (made.apply_chat_template(WHOLE[side])["input_ids"], made.encode(TEXTS[side])[1:]) for side in WHOLE
    ]


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_random_pairs_are_the_samples_of_instruct_chosen_first(load, write, word_tokenizer, task, template):
    draw, settings = random.Random(0), {"task": task, "tokenizer": word_tokenizer(chat_template=template)}

    def text(letters):
        return " ".join(draw.choices(letters, k=draw.randint(1, 12)))

    prompts = [{"system": draw.choice(["", "s"]), "question": text("abc")} for _ in range(9)]
    pairs = [prompt | {"chosen": text("de"), "rejected": text("fg")} for prompt in prompts]
    apart = [prompt | {"response": pair[side]} for side in TEXTS for prompt, pair in zip(prompts, pairs)]
    data = load("preference", write("a.jsonl", lines(*pairs)), **settings)
    assert rows(data) == rows(load("instruct", write("b.jsonl", lines(*apart)), **settings))


def test_a_table_holds_turns_as_json(load, tmp_path):
    def saved(spell):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(WHOLE), map(spell, WHOLE.values())])
        return tmp_path / "a.csv"

    assert as_bytes(load("preference", saved(json.dumps)))[1] == (b"h\ni\3q\ny o\3", b"y o\3")
    with pytest.raises(RefusedError, match="line 2: the chosen must be text, or a list of turns"):
        load("preference", saved(repr))


def test_an_answer_in_json_is_not_taken_for_turns(load, write):
    path = write("a.jsonl", json.dumps({"prompt": "p", "chosen": '[{"value": 1}]', "rejected": '[{"from": 2}]'}))
    assert [side[1] for side in as_bytes(load("preference", path))] == [b'[{"value": 1}]\3', b'[{"from": 2}]\3']


def test_a_held_out_file_is_not_left_unused_for_one_broken_pair(load, write, tmp_path):
    pair = json.dumps({"prompt": "p", "chosen": "a", "rejected": "b"}) + "\n"
    write("set/train.jsonl", pair)
    write("set/valid.jsonl", '{"prompt": "p", "chosen": "a"}\n' + pair)
    with pytest.raises(RefusedError, match=r"valid\.jsonl, line 1: .*'rejected'"):
        load("preference", tmp_path / "set")


def test_whole_texts_are_split_between_words(load, write):
    data = load("preference", write("a.jsonl", lines({"chosen": "It is blue", "rejected": "It is black"})))
    assert as_bytes(data) == [(b"It is\n blue\3", b" blue\3"), (b"It is\n black\3", b" black\3")]
    assert any("the words that both sides begin with: 1" in note for note in data.notes)


def test_whole_texts_beside_their_prompt_are_noted(load, write):
    path = write("a.csv", "prompt,chosen,rejected\nIt is,It is blue,It is red\nIt is,It is blue,red\n")
    assert (
        f"Pairs whose answers both begin by repeating the prompt: 1 ({path}, line 2)" in load("preference", path).notes
    )


def test_all_answers_after_the_prompt_count(load, write):
    path = write("a.jsonl", lines({"prompt": "q", "chosen": answer("a", "r", "b"), "rejected": "c"}))
    assert as_bytes(load("preference", path)) == [(b"q\na\3r\nb\3", b"a\3b\3"), (b"q\nc\3", b"c\3")]
    with pytest.raises(RefusedError, match="record 1: a side has several answers"):
        load("preference", path, task="seq2seq")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "q", "chosen": "a"}, "needs the columns 'chosen' and 'rejected'"),
        *[
            ({"prompt": "q", "chosen": "a", "rejected": empty}, "no rejected answer")
            for empty in (None, "", " \n", [], answer(""), answer(None))
        ],
        (WHOLE | {"chosen": EARLIER}, "no chosen answer"),
        ({"prompt": EARLIER, "chosen": "", "rejected": "a"}, "no chosen answer"),
        ({"chosen": "Human: q\n\nAssistant: ", "rejected": "Human: q\n\nAssistant: a"}, "no chosen answer"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "b")}, "differ in turn 1"),
        ({"prompt": "q", "chosen": turns("q", "a"), "rejected": "b"}, "differ in turn 1"),
        ({"query": "q", "chosen": "yes", "rejected": "yet"}, "no prompt.*data.columns.prompt"),
        ({"chosen": answer("a"), "rejected": answer("b")}, "no prompt"),
        ({"prompt": turns("q", "a"), **TEXTS}, "the prompt ends with an answer"),
    ],
)
def test_a_broken_pair_is_refused_with_its_line(load, write, record, cause):
    with pytest.raises(RefusedError, match=f"a.jsonl, line 2: .*{cause}"):
        load("preference", write("a.jsonl", lines({"prompt": "q", **TEXTS}, record)))


def test_pairs_that_teach_nothing_are_dropped_and_counted(load, write):
    path = write(
        "a.csv", "prompt,chosen,rejected\nq,long one,no\nq,same,same\nq,it is so,it is not\nlong prompt,a,b\n,a,b\n"
    )
    data = load("preference", path, seq_len=8)
    assert as_bytes(data) == [(b"q\nlong o", b"long o"), (b"q\nno\3", b"no\3")]
    assert {
        f"Pairs cut to data.seq_len=8: 1 ({path}, line 2)",
        f"Pairs dropped because both sides are the same: 1 ({path}, line 3)",
        f"Pairs dropped because their sides differ only beyond data.seq_len=8: 1 ({path}, line 4)",
        f"Pairs dropped because the prompt alone fills data.seq_len=8: 1 ({path}, line 5)",
        f"Records dropped because they have no prompt: 1 ({path}, line 6)",
    } <= set(data.notes)


def test_the_longest_pair_makes_the_largest_microbatch(load, write):
    path = write("a.csv", f"prompt,chosen,rejected\nq,{'a' * 30},{'b' * 30}\nq,a,{'b' * 40}\nq,{'a' * 99},b\n")
    data = load("preference", path, eval_fraction=0.3)
    assert (data.longest, len(data.eval)) == ((1,), 1)
    assert load("preference", path, eval_fraction=0.3, packing=True).longest == (0,)
