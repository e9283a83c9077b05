import pytest

from pipetrain import load_config
from pipetrain.cli.commands import check_job
from pipetrain.config.schema import SourceConfig
from pipetrain.utils.errors import RefusedError

OWN = "data.train={_target_:my.rows}"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").mkdir()
    for name in ("a.txt", "007", "job/b.txt", "job/c.txt", "job/chat.jinja"):
        (tmp_path / name).write_text("text")
    (tmp_path / "job/mix.yaml").write_text(
        "model: {name: gpt2}\n"
        "data:\n"
        "  {kind: instruct, sources: [{path: a.txt, weight: 3}, {path: [b.txt]}], eval_path: c.txt,\n"
        "   chat_template: chat.jinja, train_on_prompts: true}\n"
    )


def checked(*overrides):
    check_job("train", config := load_config(overrides))
    return config.data


def test_a_recipes_files_are_found_beside_it(tmp_path):
    data, job = checked("recipe=job/mix.yaml", "data.sources.1.weight=0.5"), tmp_path / "job"
    assert data.sources == [SourceConfig("a.txt", 3), SourceConfig([str(job / "b.txt")], 0.5)]
    assert (data.eval_path, data.chat_template) == (str(job / "c.txt"), str(job / "chat.jinja"))
    assert checked("data.eval_path=007").eval_path == "007"


def test_a_later_path_replaces_sources_and_the_reverse():
    data = checked("recipe=job/mix.yaml", "data.path=a.txt")
    assert (data.path, data.sources) == ("a.txt", None)
    data = checked("data.sources=[{path:a.txt,weight:2}]")
    assert (data.path, data.sources) == (None, [SourceConfig("a.txt", 2)])


def test_another_source_drops_the_recipes_keys_that_it_does_not_read():
    data = checked("recipe=job/mix.yaml", "data=text")
    assert data.sources and (data.chat_template, data.train_on_prompts) == (None, False)
    data = checked("recipe=job/mix.yaml", OWN)
    assert (data.sources, data.eval_path) == (None, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.sources=[{path:a.txt,weight:0}]", "data.sources.0.weight: found 0, but it must be above 0"),
        ("data.sources=[{path:a.txt,weight:-1}]", "data.sources.0.weight: found -1, but it must be above 0"),
        ("data.sources=[{path:a.txt},{path:a.tx}]", "data.sources.1.path: .*a.tx does not exist. Did you mean 'a.txt'"),
        ("data.sources=[{weight:1}]", "data.sources.0.path: it is missing"),
        ("data.sources=[{path:a.txt,split:test}]", "data.sources.0.split: write it in the path"),
        ("data.sources=[{path:[]}]", "data.sources.0.path is empty"),
        ("data.sources=[{path:a.txt}] data.path=a.txt", "data.path is set too"),
        ("data.eval_path=*.csv", "data.eval_path: no file matches"),
        ("data.train_on_prompts=true", "data.train_on_prompts: data=text does not read it.*data=instruct"),
        ("data.sources=[{path:a.txt,template:{prompt:p,response:r}}]", "data.sources.0.template: data=text does not"),
        ("data=tokens data.path=a.txt data.chat_template=t", "data.chat_template: data=tokens does not read it"),
        ("data=preference data.train_on_prompts=true", "data=preference does not read it"),
        (f"{OWN} data.chat_template=t", "data.chat_template: data.train does not read it"),
        (f"{OWN} data.eval_path=a.txt", "data.eval_path: data.train does not read it"),
        (f"{OWN} data.sources=[{{path:a.txt}}]", "data.sources: data.train does not read it"),
        ("data.path=a.txt data.split=train", "data.split is for a hub data set"),
        ("data.path=job data.subset=main", "data.subset is for a hub data set"),
        ("data.path=hf://owner/name", "not the name of a hub data set"),
        ("data=tokens data.path=hf://datasets/owner/name", "data=tokens reads no hub data sets"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(RefusedError, match=message):
        checked(*overrides.split())
