from functools import partial

import pytest

from pipetrain.ir.plan import Role
from pipetrain.utils.errors import RefusedError
from tests.support import Scenario
from tests.toys import TinyLM, tokens


def test_the_vocabulary_head_counts():
    job = Scenario(partial(TinyLM, layers=8, width=32, vocabulary=8192), tokens(length=64))
    for disabled, holders in (("spread_head", [1]), ("", [0, 1])):
        stages = job.plan(f"pipeline.disabled_passes=[{disabled}]").stages
        assert [index for index, stage in enumerate(stages) if "head.weight" in stage.parameters] == holders
        assert not any(name.startswith("blocks") for name in stages[1].parameters)


def test_a_cut_may_fall_inside_a_block():
    first, last = Scenario(partial(TinyLM, layers=1, width=256), tokens(length=64)).plan().stages
    assert "blocks.0.up.weight" in first.parameters
    assert "blocks.0.down.weight" in last.parameters


def test_named_cuts_and_roles():
    first, last = Scenario(partial(TinyLM, tied=True), tokens()).plan("pipeline.split=[blocks.1]").stages
    assert {name.rsplit(".", 2)[0] for name in first.parameters} == {"embed", "blocks.0"}
    assert "embed.weight" in last.parameters
    for stage, module in ((first, "blocks.0.up"), (last, "blocks.1.up")):
        matmuls = [op.role for op in stage.ops if op.module == module and ("mm" in op.name or "linear" in op.name)]
        assert matmuls == [Role.FORWARD, Role.BACKWARD_INPUT, Role.BACKWARD_WEIGHT]
        assert any(op.role is Role.OPTIMIZE for op in stage.ops)
    assert first.forward_bytes == last.backward_bytes == 2 * 8 * 16 * 4


def test_a_mask_is_recomputed_rather_than_sent():
    class Masking(TinyLM):
        def hidden(self, input_ids):
            x, mask = self.embed(input_ids), (input_ids > 3).float().unsqueeze(-1)
            for block in self.blocks:
                x = block(x * mask)
            return x

    assert Scenario(Masking, tokens()).plan("pipeline.split=[blocks.2]").stages[0].forward_bytes == 2 * 8 * 16 * 4


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("[block.1]", "Did you mean 'blocks.1'"),
        ("[embed]", "nothing to compute"),
        ("[blocks.1,blocks.1]", "names a module twice"),
        ("[blocks.2,blocks.1]", "'blocks.1' does not begin after 'blocks.2'"),
    ],
)
def test_bad_cuts_are_refused(split, message):
    with pytest.raises(RefusedError, match=message):
        Scenario(TinyLM, tokens()).plan(f"pipeline.split={split}", f"mesh.pp={split.count(',') + 2}")
