import json

import pytest
import transformers

from pipetrain.checkpoint.export import describe
from pipetrain.data import Data
from pipetrain.data.info import DataInfo
from pipetrain.models.export.files import unpack
from tests.models.helpers import ENCODER, build, custom


def classifier(names):
    config = transformers.BertConfig(vocab_size=8, id2label=dict(enumerate(names)), **ENCODER)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize(
    ("built", "trained", "digest", "saved"),
    [
        ("LABEL_0 LABEL_1", "cat dog", None, "cat dog"),
        ("good bad", "cat dog", "of files", "cat dog"),
        ("bad good", "1 2", "of files", "bad good"),
        ("cat dog", "n01 n02", None, "cat dog"),
    ],
)
def test_a_builders_classifier_is_saved_with_the_classes_that_it_was_trained_on(built, trained, digest, saved):
    data = Data([], None, list, info=DataInfo(class_names=tuple(trained.split())), digest=digest)
    files = describe(build(custom(classifier, names=built.split())), data)["saved_model"]["files"]
    assert list(json.loads(unpack(files["config.json"]))["id2label"].values()) == saved.split()
