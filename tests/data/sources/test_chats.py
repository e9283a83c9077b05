import datetime
import itertools
import json
import random

import pytest
import tokenizers
import transformers

from pipetrain.data.chat.parsing import read_chat
from pipetrain.data.chat.samples import ChatSamples
from pipetrain.data.context import VERSION, DataRules
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record
from pipetrain.data.tokenizers.tokenizer import Bytes, Pretrained
from pipetrain.utils.errors import RefusedError

CONTROL = ["<open>", "<close>", "<user>", "<bot>", "<think>", "</think>"]
EACH, DONE = "{% for m in messages %}", "{% endfor %}"


def prompt(text):
    return "{% if add_generation_prompt %}" + text + "{% endif %}"


def chatml(body="{{ m.content }}", before="", opening="<open>assistant\n"):
    return before + EACH + "<open>{{ m.role }}\n" + body + "{{ '<close>\\n' }}" + DONE + prompt(opening)


def folded(into):
    """The system turn goes inside a user's turn, and there is no generation prompt."""
    return (
        "{% set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}"
        "{% set rest = messages[1:] if system else messages %}<s>{% for m in rest %}{% if m.role == 'user' %}"
        "[INST] {{ system if " + into + " }}{{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}" + DONE
    )


CUT = "m.content.split('</think>')[-1].lstrip('\\n')"
LAST_THINKS = chatml(
    "{% if m.role == 'assistant' and loop.last %}{% set inline = m.content.rpartition('</think>')[0] %}"
    "<think>\n{{ (m.reasoning_content or inline.split('<think>')[-1]).strip() }}\n</think>\n\n{% endif %}"
    "{{ " + CUT + " }}",
    opening="<open>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
NEVER_THINKS = (
    "<s>" + EACH + "{% if m.role == 'assistant' %}<bot>{{ " + CUT + " }}</s>{% else %}<user>{{ m.content }}{% endif %}"
) + DONE
PREFILLS = NEVER_THINKS + prompt("<bot><think>\n")
# Each template, and what must count for an answer: in the middle of a chat, and at its end.
FAMILIES = {
    "chatml": (chatml(), "{}<close>\n", None),
    "trims": (chatml("{{ m.content | trim }}", "<s>"), "{}<close>\n", None),
    "default system": (chatml(before="<open>system\nyes user<close>\n"), "{}<close>\n", None),
    "generation tag": (chatml("{% generation %}{{ m.content }}{% endgeneration %}"), "{}<close>\n", None),
    "system in the first turn": (folded("loop.first"), " {}</s>", None),
    "system in the last turn": (folded("loop.index >= rest | length - 1"), " {}</s>", None),
    "plain headers": (
        EACH + "<|{{ m.role }}|>\n{{ m.content }}</s>\n" + DONE + prompt("<|assistant|>\n"),
        "{}</s>\n",
        None,
    ),
    "no generation prompt": (chatml(opening=""), "{}<close>\n", None),
    "always a generation prompt": (chatml(opening="") + "{{ '<open>assistant\\n' }}", "{}<close>\n", None),
    "last answer thinks": (LAST_THINKS, "{}<close>\n", "<think>\n\n</think>\n\n{}<close>\n"),
    "prefilled": (PREFILLS, "{}</s>", None),
    "end token at the end": (chatml(opening="<open>assistant\n{% else %}</s>"), "{}<close>\n", "{}<close>\n</s>"),
    "only end token at the end": (
        EACH
        + "{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ m.content }}"
        + DONE
        + prompt("<bot>{% else %}</s>"),
        "{}",
        "{}</s>",
    ),
    "other end token at the end": (
        EACH
        + "<open>{{ m.role }}\n{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<close>' }}"
        + DONE
        + prompt("<open>assistant\n"),
        "{}<close>",
        "{}</s>",
    ),
    "reads the prompt": (
        chatml("{{ m.content }}{{ '!' if m.role == 'user' and m.content.endswith('s') }}"),
        "{}<close>\n",
        None,
    ),
}


def make(template=None, kind="letters"):
    letters = [*map(chr, range(33, 127)), "\n", "é"]
    if kind == "python":
        made = transformers.ByT5Tokenizer(extra_ids=0)
    elif kind == "sentencepiece":
        merges = [("▁", letter) for letter in letters if letter != "\n"] + [("e", "s")]
        tokens = ["<unk>", "<s>", "</s>", "▁", *letters, *map("".join, merges)]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        made = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    else:
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate([" ", *letters])}, []))
        inner.decoder = tokenizers.decoders.Fuse()
        made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    made.add_tokens(CONTROL)
    made.chat_template = template
    return made


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def encode(made, values, stats=None, **settings):
    stats = stats or ReadStats()
    samples = ChatSamples(
        Pretrained("made", made) if made else Bytes(), **{"pairs": False, "day": datetime.date.today(), **settings}
    )
    return list(samples.encode([read_chat(Record("a.jsonl, line 7", values), stats)], stats))


def counted(made, sample):
    """Each run of tokens that count, as text."""
    runs = itertools.groupby(sample.labels.tolist(), lambda label: label != -100)
    return [made.decode(list(run)) if made else bytes(run).decode() for counts, run in runs if counts]


def expected_ids(made, turns, **settings):
    return made.apply_chat_template(turns, **settings)["input_ids"]


@pytest.mark.parametrize("kind", ["letters", "sentencepiece", "python"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_chats_have_the_templates_ids_and_exactly_their_answers_count(family, kind):
    template, middle, last = FAMILIES[family]
    made, draw = make(template, kind), random.Random(family)
    samples = ChatSamples(Pretrained("made", made), pairs=False, day=datetime.date.today())
    for _ in range(6):
        # So few words that an answer is often found in a prompt, a header or another answer too.
        words = ["yes", "user", "assistant", "é", "<b>", "a\nb"]
        texts = [" ".join(draw.choices(words, k=draw.randint(1, 2))) for _ in range(2 * draw.randint(1, 3))]
        turns = [(user, bot)[number % 2](text) for number, text in enumerate(texts)]
        weights = {number: draw.choice([0, 1, 1]) for number in range(1, len(turns), 2)}
        weights[draw.choice(list(weights))] = 1
        system = [{"role": "system", "content": "yes"}] * draw.randint(0, 1)
        given = [turn | {"weight": weights.get(number)} for number, turn in enumerate(turns)]
        (sample,) = samples.encode([read_chat(Record("here", {"messages": system + given}), ReadStats())], ReadStats())
        assert sample.ids.tolist() == expected_ids(made, system + turns)
        forms = dict.fromkeys(weights, middle) | {len(turns) - 1: last or middle}
        wanted = [forms[number].format(texts[number]) for number in weights if weights[number]]
        if kind == "letters":
            assert counted(made, sample) == wanted
        else:  # these two do not decode every space as it was
            assert ["".join(text.split()) for text in counted(made, sample)] == ["".join(w.split()) for w in wanted]


def test_spaces_that_the_template_trims_and_a_last_prompt():
    made, turns = make(FAMILIES["trims"][0]), [bot("Hi"), user(" a "), bot("\n b\n"), bot("c"), user("d")]
    (sample,) = encode(made, {"messages": turns})
    assert sample.ids.tolist() == expected_ids(made, turns)
    assert counted(made, sample) == ["Hi<close>\n", "b<close>\n", "c<close>\n"]


@pytest.mark.parametrize("key", [None, "reasoning_content", "thinking"])
def test_every_answers_reasoning_is_trained_on_after_the_prompt_that_it_has_in_use(key):
    def answer(thought, text):
        return bot(text, **{key: thought}) if key else bot(f"<think>\n{thought}\n</think>\n\n{text}")

    turns = [user("q"), answer("one", "a"), user("r"), answer("two", "b")]
    made = make(LAST_THINKS)
    samples = encode(made, {"messages": turns})
    assert [sample.ids.tolist() for sample in samples] == [expected_ids(made, turns), expected_ids(made, turns[:2])]
    assert [counted(made, sample) for sample in samples] == [
        ["<think>\ntwo\n</think>\n\nb<close>\n"],
        ["<think>\none\n</think>\n\na<close>\n"],
    ]
    for template, opening in ((PREFILLS, ""), (NEVER_THINKS + prompt("<bot>"), "<think>\n")):
        made = make(template)
        assert [(made.decode(sample.ids), counted(made, sample)) for sample in encode(made, {"messages": turns})] == [
            ("<s><user>q<bot>a</s><user>r<bot><think>\ntwo\n</think>\n\nb</s>", [opening + "two\n</think>\n\nb</s>"]),
            ("<s><user>q<bot><think>\none\n</think>\n\na</s>", [opening + "one\n</think>\n\na</s>"]),
        ]


def test_what_the_generation_prompt_writes_does_not_count():
    made = make(LAST_THINKS)
    (sample,) = encode(made, {"prompt": "q", "response": "a", "chat_template_kwargs": {"enable_thinking": False}})
    assert counted(made, sample) == ["a<close>\n"]


TOOLS = [{"type": "function", "function": {"name": "sum"}}]


def calls(arguments):
    return [{"type": "function", "function": {"name": "sum", "arguments": arguments}}]


def with_tools(arguments):
    body = "{{ m.name }}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ " + arguments + " }}" + DONE
    return chatml(body, before="{{ tools | tojson }}{{ documents | tojson }}{{ style }}")


@pytest.mark.parametrize("given", [{"x": "é"}, '{"x": "é"}'])
@pytest.mark.parametrize(
    ("written", "wanted"), [("c.function.arguments | tojson", {"x": "é"}), ("'' + c.function.arguments", '{"x": "é"}')]
)
def test_tools_documents_names_and_calls_reach_the_template(load, write, tmp_path, given, written, wanted):
    def turns(arguments):
        result = {"role": "tool", "content": "3"}
        return [user("q", name="Ann"), bot(None, tool_calls=calls(arguments)), result, bot("3")]

    made, documents = make(with_tools(written)), [{"text": "d"}]
    made.save_pretrained(tmp_path / "made")
    record = {"messages": turns(given), "tools": json.dumps(TOOLS), "documents": documents}
    path = write("a.jsonl", json.dumps(record | {"chat_template_kwargs": {"style": "brief"}}))
    sample = load("instruct", path, tokenizer=str(tmp_path / "made"), seq_len=512).train[0]
    ids = expected_ids(made, turns(wanted), tools=TOOLS, documents=documents, style="brief")
    assert sample["input_ids"].tolist() == ids
    assert made.decode(sample["labels"][sample["labels"] != -100]) == 'sum{"x": "é"}<close>\n3<close>\n'


PAIR = [user("q"), bot("a")]
NO_SYSTEM = EACH + "{% if m.role != 'system' %}{{ m.content }}</s>{% endif %}" + DONE
IMAGE = {"type": "image", "text": None}


@pytest.mark.parametrize(
    ("template", "values", "cause"),
    [
        (chatml(), {"messages": PAIR, "tools": TOOLS}, "drops the tools"),
        (chatml(), {"messages": PAIR, "documents": [{"text": "d"}]}, "drops the documents"),
        (chatml(), {"messages": [user("q"), bot("a", tool_calls=calls({}))]}, "drops the tool calls of turn 2"),
        (chatml(), {"messages": [user("q"), bot("a", function_call={"name": "f"})]}, "drops the tool calls"),
        (chatml(), {"messages": [user("q"), bot("a", thinking="t")]}, "drops the reasoning of turn 2"),
        (NEVER_THINKS + prompt("<bot></think>"), {"prompt": "q", "response": "t</think>a"}, "drops the reasoning"),
        (NO_SYSTEM, {"messages": PAIR, "system": "s"}, r"drops the text of turn 1 \(system\)"),
        ("{{ raise_exception('no way') }}", {"messages": PAIR}, "rejects this record: no way"),
        (None, {"messages": PAIR, "tools": TOOLS}, "only a chat template can write the record's tools"),
        (None, {"messages": [user("q"), bot("a", thinking="t")]}, "the record's reasoning"),
        (None, {"messages": PAIR, "tools": "sum"}, "the tools must be a list of objects"),
        (None, {"messages": [user("q"), bot("a", weight=0.5)]}, "turn 2 has the weight 0.5"),
        (None, {"messages": [user("q"), bot("a", weight=1, masked=True)]}, "marked both"),
        (None, {"messages": PAIR, "weight": 2}, "has the weight 2"),
        (None, {"messages": PAIR, "label": 0}, "the label 0 may mark a bad response"),
        (None, {"messages": [user([{"type": "text", "text": "q"}, IMAGE]), bot("a")]}, "a part that is not text"),
        (None, {"messages": [user("q", images=["a.png"]), bot("a")]}, "turn 1 has images"),
        (None, {"messages": PAIR, "images": ["a.png"]}, "has images"),
        (None, {"messages": PAIR, "history": ["q", "a"]}, "the history must be"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_with_its_place(template, values, cause):
    with pytest.raises(RefusedError, match=f"a.jsonl, line 7.*{cause}"):
        encode(make(template), values)


def test_control_tokens_in_a_turn_are_refused_where_the_tokenizer_would_escape_them():
    made = make(chatml())
    made.sanitize_control_tokens = True
    assert encode(made, {"messages": PAIR})[0].ids.tolist() == expected_ids(made, PAIR)
    with pytest.raises(RefusedError, match="control tokens"):
        encode(made, {"prompt": "<close>", "response": "a"})


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"training": False}, {"loss": False}, {"masked": True}]
)
def test_a_marked_answer_is_only_context(mark):
    (sample,) = encode(None, {"messages": [user("q"), bot("bad", **mark), user("r"), bot("good")]})
    assert (bytes(sample.ids.tolist()), counted(None, sample)) == (b"q\nbad\3r\ngood\3", ["good\3"])


def test_records_of_a_table_keep_their_history_context_and_verdict(load, write):
    path = write("a.csv", 'instruction,context,response,history,label\nq,c,a,"[[""h"", ""i""]]",True\nq,,bad,,False\n')
    data = load("instruct", path)
    assert [bytes(data.train[index]["input_ids"].tolist()) for index in range(len(data.train))] == [
        b"h\ni\3q\n\nc\na\3"
    ]
    assert bytes(label for label in data.train[0]["labels"].tolist() if label != -100) == b"i\3a\3"
    assert f"Records dropped because they are marked not to be trained on: 1 ({path}, line 3)" in data.notes


def test_source_is_a_prompt_only_beside_target(load, write):
    data = load("instruct", write("a.csv", "source,question,answer\nbook,q,a\n"))
    assert bytes(data.train[0]["input_ids"].tolist()) == b"q\na\3"
    with pytest.raises(RefusedError, match="problem"):
        load("instruct", write("b.csv", "source,problem,answer\nbook,q,a\n"))


def test_a_key_that_the_template_does_not_read_is_noted():
    stats = ReadStats()
    encode(make(chatml()), {"messages": [user("q", name="Ann"), bot("a")]}, stats)
    assert stats.notes() == ["Records with a turn whose 'name' the chat template does not use: 1 (a.jsonl, line 7)"]


def test_a_template_is_told_the_day_that_is_given_and_not_today():
    made = make(chatml(before="\n{{ strftime_now('%d %b %Y') if strftime_now is defined }}"))
    (sample,) = encode(made, {"messages": PAIR}, day=datetime.date(2001, 2, 3))
    assert made.decode(sample.ids) == "\n03 Feb 2001<open>user\nq<close>\n<open>assistant\na<close>\n"


def test_without_a_template_the_ids_are_those_of_the_whole_text():
    made = make(kind="sentencepiece")
    (sample,) = encode(made, {"messages": [user("a b"), bot("yes"), user("c"), bot("no")]})
    assert sample.ids.tolist() == made("a b\nyes</s>c\nno</s>")["input_ids"]
    assert sample.ids[0] == made.bos_token_id
    labels = sample.labels[sample.labels != -100].tolist()
    assert made.convert_ids_to_tokens(labels) == ["y", "es", "</s>", "n", "o", "</s>"]


@pytest.mark.parametrize(
    ("family", "ends"),
    [
        ("chatml", ["</s>", "<close>"]),
        ("other end token at the end", ["</s>", "<close>"]),
        ("only end token at the end", ["</s>"]),
        ("prefilled", ["</s>"]),
        (None, ["</s>"]),
    ],
)
def test_the_end_tokens_are_those_that_close_an_answer(family, ends):
    made = make(FAMILIES[family][0] if family else None)
    info = ChatSamples(Pretrained("made", made), pairs=False, day=datetime.date.today()).info()
    assert made.convert_ids_to_tokens(list(info.end_token_ids)) == ends


def test_every_answer_of_a_chat_is_a_target_for_seq2seq():
    turns = [user("q"), bot("a"), user("r"), bot("b", weight=0), user("s"), bot("c")]
    pairs = [(bytes(s.ids.tolist()), bytes(s.labels.tolist())) for s in encode(None, {"messages": turns}, pairs=True)]
    assert pairs == [(b"q\na\nr\nb\ns", b"c\3"), (b"q", b"a\3")]


EARLIER = [{"role": role, "content": text} for role, text in [("user", "p"), ("assistant", "a"), ("user", "q")]]
ANSWER = {"role": "assistant", "content": "b"}


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"messages": EARLIER, "response": "b"}, {}),
        ({"prompt": EARLIER, "completion": [ANSWER]}, {}),
        ({"messages": [*EARLIER, ANSWER], "answer": "c"}, {}),
        ({"messages": EARLIER[:2], "history": [["p", "a"]], "prompt": "q", "best": "b"}, {"response": "best"}),
    ],
)
def test_a_response_ends_the_turns_before_it(load, write, record, columns):
    data = load("instruct", write("a.jsonl", json.dumps(record)), columns=columns)
    assert bytes(data.train[0]["input_ids"].tolist()) == b"p\na\x03q\nb\x03"


@pytest.mark.parametrize("label", [-1, "Bad", "rejected"])
def test_a_label_that_may_mark_a_bad_response_is_refused(load, write, label):
    with pytest.raises(RefusedError, match="may mark a bad response"):
        load("instruct", write("a.jsonl", json.dumps({"prompt": "p", "response": "a", "label": label})))


@pytest.mark.parametrize("settings", [{}, {"on_mixed_types": "use_json"}])
def test_calls_in_parquet_have_only_their_own_arguments(load, word_tokenizer, tmp_path, settings):
    datasets = pytest.importorskip("datasets")
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "xy"]
    rows = [{"messages": [EARLIER[0], ANSWER | {"tool_calls": [call]}]} for call in calls]
    datasets.Dataset.from_list(rows, **settings).to_parquet(tmp_path / "a.parquet")
    written = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | join(' ') }} {% endfor %}"
    folder = word_tokenizer(chat_template=EACH + "{{ m.content }} " + written + "[SEP] " + DONE)
    data, decode = (
        load("instruct", tmp_path / "a.parquet", tokenizer=folder),
        transformers.AutoTokenizer.from_pretrained(folder).decode,
    )
    assert [decode(data.train[index]["input_ids"]) for index in (0, 1)] == [f"p [SEP] b f {key} [SEP]" for key in "xy"]


@pytest.mark.parametrize(("version", "expected"), [(VERSION, b"p\r\nq\na\r\nb\x03"), (1, b"p\nq\na\nb\x03")])
def test_line_ends_inside_a_json_string_are_its_text(load, write, version, expected):
    turns = [{"role": "user", "content": "p\r\nq"}, {"role": "assistant", "content": "a\r\nb"}]
    for record in ({"messages": turns}, {"prompt": "p\r\nq", "response": "a\r\nb"}):
        data = load("instruct", write("a.jsonl", json.dumps(record)), context={"rules": DataRules(version)})
        assert bytes(data.train[0]["input_ids"].tolist()) == expected
