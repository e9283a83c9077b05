import csv
import json
import random

import pytest
import transformers

from pipetrain.config.schema import TemplateConfig
from pipetrain.data import DataRules
from pipetrain.utils.errors import RefusedError

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture
def records(write):
    return lambda *values: write("a.jsonl", "".join(json.dumps(value) + "\n" for value in values))


def samples(data):
    return [
        (row["input_ids"].tolist(), row["labels"].tolist())
        for row in map(data.train.__getitem__, range(len(data.train)))
    ]


def texts(data):
    """Each sample's bytes, and those that count."""
    return [(bytes(ids).decode(), bytes(at for at in labels if at != -100).decode()) for ids, labels in samples(data)]


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def test_of_a_conversational_prompt_and_completion_the_completion_counts(load, records):
    path = records({"prompt": turns("p", "a", "q"), "completion": turns("", "b")[1:]})
    assert texts(load("instruct", path)) == [("p\na\3q\nb\3", "b\3")]


def test_a_table_holds_a_conversational_prompt_and_completion_as_json(load, tmp_path):
    def loaded(*cells):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("prompt", "completion"), cells])
        return load("instruct", tmp_path / "a.csv")

    prompt, completion = turns("p"), turns("", "a")[1:]
    assert texts(loaded(json.dumps(prompt), json.dumps(completion))) == [("p\na\3", "a\3")]
    with pytest.raises(RefusedError, match="line 2: the prompt must be text, or a list of turns"):
        loaded(repr(prompt), repr(completion))
    quoting = loaded("Write a chat", json.dumps(completion))
    assert texts(quoting)[0][1] == json.dumps(completion) + "\3"
    assert any("looks like a list of turns" in note for note in quoting.notes)


@pytest.mark.parametrize("count", [1, 2])
def test_tool_calls_in_both_forms_get_the_ids_of_the_saved_tokenizers_template(load, records, tmp_path, count):
    function, calls = {"name": "f", "parameters": {}}, [{"name": "f", "arguments": {"x": n}} for n in range(count)]
    tools = [{"type": "function", "function": function}]

    def chat(spell):
        given = [{"type": "function", "function": call | {"arguments": spell(call["arguments"])}} for call in calls]
        call, result = {"role": "assistant", "content": None, "tool_calls": given}, {"role": "tool", "content": "3"}
        return [*turns("q"), call, result, *turns("", "é")[1:]]

    said = {"human": "q", "function_call": json.dumps(calls if count > 1 else calls[0]), "observation": "3", "gpt": "é"}
    sharegpt = {"conversations": [{"from": k, "value": v} for k, v in said.items()], "tools": json.dumps([function])}
    path = records({"messages": chat(json.dumps), "tools": tools}, sharegpt)
    data = load("instruct", path, chat_template=TEMPLATE)
    data.save_tokenizer(tmp_path / "saved")
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(chat(dict), tools)
    assert [ids for ids, _ in samples(data)] == [expected["input_ids"]] * 2
    assert [counted for _, counted in texts(data)] == [('f{"x": 0}f{"x": 1}'[: 9 * count]) + "\3é\3"] * 2


def test_random_ready_made_ids_keep_their_labels_and_lose_their_padding(load, records):
    draw, given, expected = random.Random(0), [], []
    for _ in range(60):
        ids = draw.choices(range(1, 900), k=draw.randint(2, 9))
        marks = draw.sample(["labels", "completion_mask", "assistant_masks"], draw.randint(0, 3))
        masks = {name: [draw.randint(0, 1) for _ in ids[1:]] + [1] for name in marks}
        counts = [all(mask[at] for mask in masks.values()) for at in range(len(ids))]
        expected.append((ids, [token if count else -100 for token, count in zip(ids, counts)]))
        if "labels" in masks:
            masks["labels"] = [token if count else -100 for token, count in zip(ids, masks["labels"])]
        record = {"input_ids": ids, **masks}
        if draw.randint(0, 1):
            left, right = [0] * draw.randint(0, 2), [0] * draw.randint(0, 2)
            record = {key: left + row + right for key, row in (record | {"attention_mask": [1] * len(ids)}).items()}
        given.append(record)
    data = load("instruct", records(*given))
    assert samples(data) == expected
    assert (data.info.vocab_size, data.save) == (max(max(ids) for ids, _ in expected) + 1, None)


def test_ready_made_ids_in_a_table_are_cut_and_dropped_like_other_records(load, write, word_tokenizer):
    rows = ['"[5,6,7,8]","[-100,6,7,8]"', '"[5,6]","[5,-100]"', '"[5,6,7,8]","[-100,-100,-100,8]"']
    path = write("a.csv", "\n".join(["tokens,labels", *rows]))
    data = load("instruct", path, seq_len=3, columns={"input_ids": "tokens"}, tokenizer=word_tokenizer())
    assert (samples(data), data.info.vocab_size) == ([([5, 6, 7], [-100, 6, 7])], 31)
    assert f"Records dropped because none of their tokens counts: 1 ({path}, line 3)" in data.notes
    assert f"Records dropped because the prompt alone fills data.seq_len=3: 1 ({path}, line 4)" in data.notes


def test_ready_made_ids_for_seq2seq(load, records):
    path = records({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [7, -100]})
    assert samples(load("instruct", path, task="seq2seq")) == [([5, 6], [7])]
    with pytest.raises(RefusedError, match="need the target in labels"):
        load("instruct", records({"input_ids": [5, 6]}), task="seq2seq")


SEGMENTS = {"segments": [{"label": False, "text": "q: "}, {"label": True, "text": "a\3"}, {"label": 0, "text": "r"}]}


def test_segments_get_no_special_tokens(load, records, word_tokenizer):
    assert texts(load("instruct", records(SEGMENTS))) == [("q: a\3r", "a\3")]
    path = records({"segments": [{"label": False, "text": "a"}, {"label": True, "text": "b [SEP]"}]})
    assert samples(load("instruct", path, tokenizer=word_tokenizer())) == [([5, 6, 3], [-100, 6, 3])]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [5, 6], "labels": [6]}, "2 input_ids but 1 labels"),
        ({"input_ids": [5, 6], "labels": 1}, "the labels must be a list"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "the model shifts the labels itself"),
        ({"input_ids": [5, -100]}, "one is -100"),
        ({"input_ids": [5, 6.5]}, "one is 6.5"),
        ({"input_ids": [[5, 6]]}, "one is a list"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "has a gap"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 2]}, "packed rows"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "packed rows"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}, "packed rows"),
        ({"messages": turns("p", "a"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not bring"),
        ({"segments": [{"text": "a"}]}, "segment 1 is"),
        ({"conversations": [{"from": "function_call", "value": "f(1)"}]}, "the function call must be JSON"),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "the tool calls must be"),
    ],
)
def test_a_broken_record_is_refused_with_its_line(load, records, record, cause):
    with pytest.raises(RefusedError, match=f"a.jsonl, line 2.*{cause}"):
        load("instruct", records({"input_ids": [1, 2]}, record))


NESTED = [{"pair": {"en": f"e{n}", "de": [f"d{n}"], "class": n}, "id": n} for n in range(2)]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "flat.csv"])
def test_columns_may_name_nested_fields(load, records, tmp_path, form):
    path = records(*NESTED) if form == "jsonl" else tmp_path / f"a.{form}"
    if form == "parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(NESTED)
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
    elif form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["pair"], *([json.dumps(row["pair"])] for row in NESTED)])
    elif form == "flat.csv":
        path.write_text("pair.en,pair.de[0],pair.class\ne0,d0,0\ne1,d1,1\n")
    data = load("instruct", path, columns={"prompt": "pair.en", "response": "pair.de[0]"})
    assert texts(data) == [("e0\nd0\3", "d0\3"), ("e1\nd1\3", "d1\3")]
    data = load("labelled", path, columns={"text": "pair.en", "label": "pair.class"})
    assert (bytes(data.train[1]["input_ids"].tolist()), data.train[1]["labels"]) == (b"e1", 1)
    assert texts(load("text", path, columns={"text": "pair.en"}, seq_len=5)) == [("e0\ne1", "e0\ne1")]


def test_a_nested_field_that_is_missing_is_refused(load, records):
    with pytest.raises(RefusedError, match=r"line 3: .*'en' of 'pair', but that has \['fr'\]"):
        load("text", records(*NESTED, {"pair": {"fr": "f"}}), columns={"text": "pair.en"})


@pytest.mark.parametrize(
    ("record", "prompt", "response", "expected"),
    [
        (NESTED[0], "to German: {{ pair.en }}", "{{ pair.de[0] }}", "to German: e0\nd0"),
        ({"q": "{{ 6 * 7 }}{% x", "a": "<{{ q }}>"}, "{{ q }}", "{{ a }}", "{{ 6 * 7 }}{% x\n<{{ q }}>"),
        ({"Full Name": "n", "a ($)": 2}, "{{ full_name }}", "{{ record['a ($)'] }}", "n\n2"),
        ({"range": "r", "m": {"items": ["é", "<"]}}, "{{ range }}", "{{ m.items | tojson }}", 'r\n["é", "<"]'),
        ({"text": "t", "label": 0}, "{{ text }}", "{{ ['no', 'yes'][label] }}", "t\nno"),
        ({"instruction": "i", "input": "x", "output": "o"}, "{{ input }}: {{ instruction }}", None, "x: i\no"),
        ({"instruction": "i", "input": None, "output": "o"}, "{{ instruction ~ input }}", None, "i\no"),
        ({"system": "s", "question": "q", "a": 1}, None, "{{ a }}{{ b | default('!') }}", "s\nq\n1!"),
        ({"system": "s", "q": "q", "a": 1}, "{{ q }} {{ system }}", "{{ a }}", "q s\n1"),
        ({"record": {"q": "q"}, "a": 1}, "{{ record.get('q') }}", "{{ a }}", "q\n1"),
        ({"text": "t", "label": 0, "name": "no"}, "{% set _ = label %}{{ text }}", "{{ name }}", "t\nno"),
        ({"poem": "p"}, "Write one.", "{{ poem }}", "Write one.\np"),
    ],
)
def test_a_template_writes_the_prompt_and_the_response(load, records, record, prompt, response, expected):
    data = load("instruct", records(record), template=TemplateConfig(prompt, response))
    assert texts(data) == [(expected + "\3", expected.split("\n")[-1] + "\3")]


def test_a_template_gives_a_table_its_prefix_and_enters_the_cache_key(load, write):
    path = write("a.csv", "Title\nen;de;note\none;eins;n\n")
    for prefix in ("a: ", "b: "):
        data = load("instruct", path, task="seq2seq", template=TemplateConfig(prefix + "{{ en }}", "{{ de }}"))
        assert texts(data) == [(prefix + "one", "eins\3")]
        assert f"Files with unused columns 'note': 1 ({path})" in data.notes


def test_empty_fields_of_a_template_are_counted(load, records):
    path = records({"q": "q", "a": 0}, {"q": "", "a": 1}, {"q": None, "a": 2})
    notes = load("instruct", path, template=TemplateConfig("Q: {{ q }}", "{{ a }}")).notes
    assert f"Records in which a field of data.template is empty or holds a null: 2 (first: {path}, line 2)" in notes


def test_a_template_writes_the_prompt_of_a_pair(load, records):
    path = records({"topic": "t", "chosen": "a", "rejected": "b"})
    pair = load("preference", path, template=TemplateConfig("On {{ topic }}", None)).train[0]
    assert [bytes(pair[key].tolist()) for key in ("input_ids", "rejected_input_ids")] == [b"On t\na\3", b"On t\nb\3"]
    with pytest.raises(RefusedError, match="data=preference has no response"):
        load("preference", path, template=TemplateConfig("{{ topic }}", "{{ chosen }}"))


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("{{ extra }}", r"line 2: data.template.prompt: 'extra' is undefined"),
        ("{% if extra %}x{% endif %}", "line 2: .*'extra' is undefined"),
        ("{{ pair.fr }}", "line 1: .*no attribute 'fr'"),
        ("{{ pair.de }}", "line 1: .*prints a list"),
        ("{{ pair.en.title }}", "line 1: .*prints a builtin"),
        ("{{ pair.__class__.__name__ }}", "line 1: .*unsafe"),
        ("{{ pair.de.pop() }}", "line 1: .*unsafe"),
        ("{{ pair.de | random }}", "No filter named 'random'"),
        ("{{ record.get('extra', '') }}", "must name each field"),
        ("{{ id }}{% for name in record %}{{ record[name] }}{% endfor %}", "must name each field"),
        ("{{ pair.en }", "not valid Jinja"),
        ("Say: {pair.en}", "reads no field"),
        ("pair", "reads no field"),
    ],
)
def test_a_template_that_fails_is_refused(load, records, prompt, cause):
    with pytest.raises(RefusedError, match=cause):
        load("instruct", records(NESTED[0] | {"extra": "x"}, NESTED[1]), template=TemplateConfig(prompt, "{{ id }}"))


def test_a_chat_template_replaces_the_tokenizers_and_is_saved(load, records, write, word_tokenizer, tmp_path):
    own = "{% for m in messages %}LETTER {{ m.content }} [SEP] {% endfor %}"
    path, folder = records({"prompt": "a", "response": "b"}), word_tokenizer(chat_template=own.replace("LETTER", "c"))
    settings = {
        8: own.replace("LETTER", "d"),
        9: str(write("chat.jinja", own.replace("LETTER", "e").encode("utf-8-sig"))),
        10: str(write("config.json", json.dumps({"chat_template": own.replace("LETTER", "f")}))),
    }
    for letter, setting in settings.items():
        data = load("instruct", path, tokenizer=folder, chat_template=setting)
        data.save_tokenizer(tmp_path / "saved")
        ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(turns("a", "b"))
        assert samples(data)[0][0] == ids["input_ids"] == [letter, 5, 3, letter, 6, 3]
        assert not any("learn to stop" in note for note in data.notes)
    endless = load("instruct", path, tokenizer=folder, chat_template=own.replace("[SEP]", "<|end|>"))
    assert any("will not learn to stop" in note for note in endless.notes)


def test_a_chat_template_that_is_none_is_refused(load, records, write, tmp_path):
    path = records({"prompt": "a", "response": "b"})
    for setting, cause in {
        tmp_path / "chat.jnja": "does not exist. Did you mean 'chat.jinja'",
        write("chat.jinja", "\n{% for %}"): "chat.jinja, line 2: not valid Jinja",
        write("notes.txt", "chatml"): "is not a Jinja template",
        write("config.json", "{}"): "one template under chat_template",
        tmp_path: "cannot be read",
        "{{ messages.__class__.__name__ }}": "unsafe",
        "{{ 1 / 0 }}": "division by zero",
    }.items():
        with pytest.raises(RefusedError, match=cause):
            load("instruct", path, chat_template=str(setting))
    with pytest.raises(RefusedError, match="for causal models"):
        load("instruct", path, chat_template=TEMPLATE, task="seq2seq")


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_prompts_count_on_request(load, records, template):
    path = records({"messages": turns("p", "a", "q", "b")}, SEGMENTS, {"input_ids": [5, 6], "completion_mask": [0, 1]})
    without, counted = (
        samples(load("instruct", path, chat_template=template, train_on_prompts=on)) for on in (False, True)
    )
    assert counted == [(ids, ids) for ids, _ in without] != without
    path = records({"messages": [*turns("p"), {"role": "assistant", "content": "a", "weight": 0}, *turns("q", "b")]})
    with pytest.raises(RefusedError, match="an answer is marked not to be trained on"):
        load("instruct", path, chat_template=template, train_on_prompts=True)


def test_a_run_of_the_first_release_does_not_ignore_the_new_keys(load, records):
    path = records({"prompt": "a", "response": "b"})
    with pytest.raises(RefusedError, match="an earlier release"):
        load("instruct", path, train_on_prompts=True, context={"rules": DataRules(1)})
