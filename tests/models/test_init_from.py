import json

import pytest
import torch
from safetensors.torch import save_file

from pipetrain.utils.errors import RefusedError
from tests.models import builders
from tests.models.helpers import SEED, assert_starts_as, build, custom, is_deferred, whole


@pytest.fixture
def state():
    torch.manual_seed(50)
    module = builders.tied_with_buffers()
    module(torch.randn(4, 8))
    return {key: value.clone() for key, value in module.state_dict().items()}


def loaded(state):
    torch.manual_seed(SEED)
    module = builders.tied_with_buffers()
    module.load_state_dict(state)
    return module


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


@pytest.mark.parametrize("left_out", [(), ("0.weight",), ("1.weight",)])
def test_a_tied_weight_may_be_stored_under_either_name_or_both(state, left_out, tmp_path):
    save_file(without(state, *left_out), tmp_path / "start.safetensors")
    config = custom(builders.tied_with_buffers, init_from=tmp_path / "start.safetensors")
    model = build(config)
    assert model.notes == []
    assert is_deferred(model)
    assert_starts_as(model, loaded(state))
    assert_starts_as(model, whole(config))


@pytest.mark.parametrize("indexed", [True, False])
def test_a_folder_of_bf16_shards(state, indexed, tmp_path):
    state = {key: value.bfloat16() if value.is_floating_point() else value for key, value in state.items()}
    files = {key: f"part-{key[0]}.safetensors" for key in state}
    for file in set(files.values()):
        save_file({key: value for key, value in state.items() if files[key] == file}, tmp_path / file)
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = custom(builders.tied_with_buffers, init_from=tmp_path)
    assert_starts_as(build(config), loaded(state))
    (tmp_path / "part-2.safetensors").unlink()
    with pytest.raises(RefusedError, match=r"part-2.safetensors is missing" if indexed else "Missing: 2.weight"):
        build(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: without(state, "0.bias"), r"Missing: 0\.bias"),
        (lambda state: without(state, "2.running_mean"), r"Missing: 2\.running_mean"),
        (lambda state: {**without(state, "0.bias"), "0.bais": state["0.bias"]}, r"0\.bais\. Did you mean '0\.bias'"),
        (lambda state: {**state, "0.bias": torch.ones(1)}, r"0\.bias has shape \[1\] there and \[8\] in the model"),
        (lambda state: {**state, "0.bias": torch.ones(8, dtype=torch.int8)}, r"0\.bias is torch\.int8"),
        (lambda state: {**state, "1.weight": torch.ones(8, 8)}, r"ties 0\.weight to 1\.weight, but they differ"),
    ],
)
def test_weights_that_do_not_fit_are_refused(state, change, message, tmp_path):
    save_file(change(state), tmp_path / "model.safetensors")
    with pytest.raises(RefusedError, match=message):
        build(custom(builders.tied_with_buffers, init_from=tmp_path))


def test_files_that_are_not_whole_safetensors_are_refused(state, tmp_path):
    def refused(path, message):
        with pytest.raises(RefusedError, match=message):
            build(custom(builders.tied_with_buffers, init_from=path))

    refused(tmp_path / "nothing", "does not exist")
    torch.save(state, tmp_path / "weights.bin")
    refused(tmp_path / "weights.bin", "not a whole safetensors file")
    refused(tmp_path / "weight.bin", "Did you mean 'weights.bin'")
    refused(tmp_path, "holds no .safetensors file")
    file = tmp_path / "cut.safetensors"
    save_file(state, file)
    file.write_bytes(file.read_bytes()[:-4])
    refused(file, "not a whole safetensors file")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text("{")
    refused(tmp_path, "not an index")
    index.write_text(json.dumps({"weight_map": {"0.bias": "../other.safetensors"}}))
    refused(tmp_path, "outside its folder")
