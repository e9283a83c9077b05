from unittest import mock

import pytest
import torch

from pipetrain.checkpoint.data_file import Staging
from pipetrain.models.weights import BLOCK_BYTES


@pytest.mark.parametrize(("method", "blocks"), [("snapshot", 5), ("stream", 1)])
def test_host_memory_is_not_rounded_up_to_a_power_of_two(method, blocks):
    tensors, staging = [torch.rand(size) for size in (3, BLOCK_BYTES, 0, 5)], Staging()
    expected = torch.cat(tensors).view(torch.uint8)
    with mock.patch.object(torch, "empty", wraps=torch.empty) as allocate:
        for _ in range(2):
            assert torch.equal(torch.cat([block.clone() for block in getattr(staging, method)(tensors)]), expected)
    assert [call.args[0] for call in allocate.call_args_list] == [BLOCK_BYTES] * blocks and BLOCK_BYTES.bit_count() == 1
