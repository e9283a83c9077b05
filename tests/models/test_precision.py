import pytest
import torch
from torch import nn

from pipetrain.config.schema import AmpConfig
from pipetrain.models.precision import Precision
from pipetrain.utils.errors import RefusedError


@pytest.mark.parametrize(
    "kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d]
)
@pytest.mark.parametrize(("kept", "dtype"), [([], torch.bfloat16), (["convolution"], torch.float32)])
def test_keeping_convolution_in_fp32_covers_every_kind(kind, kept, dtype):
    layer = kind(2, 2, 1)
    with Precision(layer, AmpConfig(kind="bf16", keep_fp32=kept), torch.device("cpu")).applied():
        assert layer(torch.ones_like(layer.weight)).dtype == dtype


def test_a_range_of_layers_above_9_is_refused():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(12)))
    with pytest.raises(RefusedError, match=r"amp.keep_fp32: \[0-11\] in .* one character"):
        Precision(model, AmpConfig(kind="bf16", keep_fp32=["[0-11]"]), torch.device("cpu"))
