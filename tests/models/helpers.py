import json

import torch

from pipetrain.config.schema import Config, ExportConfig, LoraConfig, ModelConfig, TrainConfig
from pipetrain.data.info import DataInfo
from pipetrain.models import build_model, build_whole
from pipetrain.models.export.contents import Export
from pipetrain.models.export.model_folder import replace_model
from pipetrain.models.export.saved_model import SavedModel
from pipetrain.models.weights import Stored

SEED = 3
LLAMA = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 3}
GPT2 = {"model_type": "gpt2", "vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32}
ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = {"model_type": "bert", "vocab_size": 300, **ENCODER}
T5 = {"model_type": "t5", "vocab_size": 300, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
VIT = {"model_type": "vit", "image_size": 16, "patch_size": 8, **ENCODER}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}


def custom(builder, *, init_from=None, lora=None, **arguments):
    target = {"_target_": f"{builder.__module__}.{builder.__name__}", **arguments}
    model = ModelConfig(kind="custom", target=target, lora=LoraConfig(**lora or {}))
    return Config(model=model, train=TrainConfig(seed=SEED, init_from=init_from and str(init_from)))


def hf(name=None, *, init_from=None, lora=None, **settings):
    model = ModelConfig(name=name and str(name), lora=LoraConfig(**lora or {}), **settings)
    return Config(model=model, train=TrainConfig(seed=SEED, init_from=init_from and str(init_from)))


def build(config, **info):
    return build_model(config.model, config.train, DataInfo(**info))


def whole(config, **info):
    return build_whole(config.model, config.train, DataInfo(**info))


def tensors_of(module):
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def materialize(model, names=None):
    """In the module's dtypes. A tensor that is only a file's comes in the file's."""
    outline = tensors_of(model.module)
    return {name: model.values[name].read().to(outline[name].dtype) for name in names or outline}


def assert_starts_as(model, expected):
    """Asks for the last tensor first, as the last stage of a pipeline would."""
    wanted, outline = tensors_of(expected), tensors_of(model.module)
    assert {name: (t.shape, t.dtype, t.requires_grad) for name, t in outline.items()} == {
        name: (t.shape, t.dtype, t.requires_grad) for name, t in wanted.items()
    }
    for name, value in materialize(model, reversed(wanted)).items():
        assert value.is_contiguous()
        assert torch.equal(value, wanted[name]), name


def is_deferred(model):
    return all(
        parameter.untyped_storage().nbytes() <= 4 for parameter in model.module.parameters() if parameter.dim() > 1
    )


def save_model(model, folder, values, add_files=None, ends=(), **settings):
    """By way of JSON, as a checkpoint keeps it."""
    saved = SavedModel.from_json(json.loads(json.dumps(SavedModel.of(model, add_files, ends).to_json())))
    tensors = {name: Stored(tuple(value.shape), value.dtype, value.clone) for name, value in values.items()}
    replace_model(folder, Export(saved, tensors, ExportConfig(**settings), 1).folder(folder).write)


def save_trained(model, folder, **more):
    """Save with every parameter moved off its start, and return the values."""
    parameters = dict(model.module.named_parameters())
    values = materialize(model)
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            values[name] += 0.1 * torch.randn(parameter.shape)
    save_model(model, folder, values, **more)
    return values
