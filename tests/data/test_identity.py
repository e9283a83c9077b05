import json
import random

import pytest
import torch

from pipetrain.config.schema import DataConfig
from pipetrain.data import Data
from pipetrain.data.collate import stack
from pipetrain.data.identity import differences, identify
from pipetrain.data.survey import survey

SAMPLES = ["the training samples"]


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr("pipetrain.data.survey._SECONDS", 100)


def identity(data, **settings):
    data = data if isinstance(data, Data) else Data(data, None, stack)
    return json.loads(json.dumps(identify(data, DataConfig(**settings))))


def rows(count=50):
    values = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "more": {"y": torch.tensor(index % 3)}} for index, x in enumerate(values)]


@pytest.mark.parametrize("prefetch", [True, False])
def test_any_changed_sample_of_a_users_dataset_shows(prefetch):
    before = identity(rows(), prefetch=prefetch)
    changed, relabelled, swapped, rounded = rows(), rows(), rows(), rows()
    changed[31]["x"] = changed[31]["x"] + 0.01
    relabelled[49]["more"]["y"] += 1
    swapped[0]["x"], swapped[3]["x"] = swapped[3]["x"], swapped[0]["x"]
    for row in rounded:
        row["x"] = row["x"].nextafter(torch.tensor(9.0))
    found = [differences(before, identity(each, prefetch=prefetch)) for each in (changed, relabelled, swapped, rounded)]
    assert found == [SAMPLES, SAMPLES, SAMPLES, []]


class Drawing:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 7:
            raise OSError("a broken sample is for training to report")
        return {"x": torch.tensor(self.generator.random())}


def test_random_samples_are_not_taken_for_other_data_and_their_generator_is_left_alone():
    for make in (lambda: random, random.Random):
        assert not differences(identity(Drawing(make())), identity(Drawing(make())))
    dataset = Drawing(random.Random(1))
    identity(dataset)
    assert dataset.generator.random() == random.Random(1).random()


def test_a_survey_that_read_less_still_agrees(monkeypatch):
    whole = identity(rows())
    monkeypatch.setattr("pipetrain.data.survey._WITHOUT_FORK", 8)
    assert not differences(whole, identity(rows(), prefetch=False))


def test_the_largest_sample_is_found():
    samples = [{"x": torch.ones(9 if index == 33 else 2)} for index in range(40)]
    assert survey(Data(samples, None, stack), DataConfig()).largest == (9, 33)


def test_files_are_told_apart_by_their_samples(load, write):
    before = identity(load("labelled", write("a.csv", "text,label\nyes,pos\nno,neg\n")))
    saved_otherwise = write("b.jsonl", '{"text": "yes", "label": "pos"}\n{"text": "no", "label": "neg"}\n')
    assert not differences(before, identity(load("labelled", saved_otherwise, seq_len=64)))
    for content, expected in [
        ("yep,pos\nno,neg", SAMPLES),
        ("yes,neg\nno,pos", SAMPLES),
        ("yes,plus\nno,minus", ["the classes"]),
    ]:
        assert differences(before, identity(load("labelled", write("a.csv", f"text,label\n{content}\n")))) == expected
