import weakref
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, load_model
from torch import nn

from pipetrain.data.tokenizers.tokenizer import Bytes
from pipetrain.models.export.files import unpack
from pipetrain.models.export.saved_model import SavedModel
from pipetrain.models.weights import Stored, write_safetensors
from tests.models import builders
from tests.models.helpers import build, custom, save_trained


def test_tensors_of_every_kind_are_written_one_at_a_time(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "transposed é": torch.arange(6.0).view(2, 3).t(),
        "half": torch.arange(3.0).bfloat16(),
        "count": torch.tensor(7),
        "strided": torch.arange(8.0)[3::5],
        "empty": torch.zeros(2, 0),
    }
    handed_out = []

    def read(name):
        assert sum(reference() is not None for reference in handed_out) == 0
        handed_out.append(weakref.ref(tensor := tensors[name].detach()))
        return tensor

    stored = {name: Stored(tuple(t.shape), t.dtype, partial(read, name)) for name, t in tensors.items()}
    write_safetensors(tmp_path / "w.safetensors", stored, {})
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), tensors, rtol=0, atol=0)


def test_a_tied_weight_is_stored_once_and_unsaved_buffers_not_at_all(tmp_path):
    values = save_trained(build(custom(builders.tied_with_buffers)), tmp_path / "model")
    module = builders.tied_with_buffers()
    assert load_file(tmp_path / "model/model.safetensors").keys() == module.state_dict().keys() - {"1.weight"}
    load_model(module, tmp_path / "model/model.safetensors")
    assert torch.equal(module[1].weight, values["0.weight"])


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def get_extra_state(self):
        return torch.tensor([7])


def test_extra_state_is_saved(tmp_path):
    save_trained(build(custom(Counter)), tmp_path / "model")
    assert load_file(tmp_path / "model/model.safetensors")["_extra_state"] == 7


def qwen2():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=256, **sizes))


def test_auto_tokenizer_reads_the_saved_tokenizer_of_a_family_whose_class_it_forces(tmp_path):
    for name, contents in SavedModel.of(build(custom(qwen2)), Bytes().save).files.items():
        (tmp_path / name).write_bytes(unpack(contents))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("a é")["input_ids"] == list("a é".encode())
