from torch import nn

from pipetrain.config.schema import LoraConfig, ModelConfig, TrainConfig
from pipetrain.data.info import DataInfo
from pipetrain.models import build_model
from pipetrain.models.quantization import nf4_weights


def with_norm_in_eval_mode():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64).eval(), nn.Dropout(), nn.Linear(64, 64))


def built(*frozen, **settings):
    model = ModelConfig("custom", {"_target_": f"{__name__}.with_norm_in_eval_mode"}, **settings)
    return build_model(model, TrainConfig(freeze=list(frozen)), DataInfo())


def test_a_module_left_in_eval_mode_stays_so_once_it_is_frozen():
    assert [layer.training for layer in built("0.*", "1.*").module] == [True, False, True, True]
    assert built("0.*").module[1].training


def test_adapters_freeze_by_the_models_own_names_and_stay_out_of_nf4():
    model = built("0.lora_A.weight", "*.3.lora_B.default.weight", lora=LoraConfig(rank=2, targets=["0", "3"]))
    trained = [name for name, parameter in model.module.named_parameters() if parameter.requires_grad]
    assert trained == [f"base_model.model.{name}.default.weight" for name in ("0.lora_B", "3.lora_A")]
    assert list(nf4_weights(model, "nf4", ())) == [f"base_model.model.{name}.base_layer.weight" for name in "03"]
