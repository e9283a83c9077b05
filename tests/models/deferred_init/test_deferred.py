import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pipetrain.utils.errors import RefusedError
from tests.models import builders
from tests.models.helpers import SEED, assert_starts_as, build, custom, is_deferred, materialize, tensors_of, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


def plainly(builder, **arguments):
    torch.manual_seed(SEED)
    random.seed(SEED)
    np.random.seed(SEED)
    return builder(**arguments)


@pytest.mark.parametrize(
    "builder",
    [
        builders.layers,
        builders.initialisers,
        builders.views_and_data,
        builders.copies_and_ties,
        builders.constants,
        builders.reads_random_values,
        builders.weight_norms,
        builders.generators,
        builders.probes_shapes,
        builders.odd_large_sizes,
    ],
)
def test_deferred_weights_have_the_bits_of_a_plain_build(builder):
    model = build(custom(builder))
    assert model.notes == []
    assert is_deferred(model)
    assert_starts_as(model, plainly(builder))
    assert_starts_as(model, whole(custom(builder)))


def test_any_share_of_the_weights_starts_the_same_and_no_two_layers_alike():
    expected = tensors_of(plainly(builders.stack, depth=4))
    weights = []
    for layer in range(4):
        name = f"{layer}.weight"
        weight = build(custom(builders.stack, depth=4)).values[name].read()
        assert torch.equal(weight, expected[name])
        assert not any(torch.equal(weight, other) for other in weights)
        weights.append(weight)


def test_plain_attributes_are_real():
    module, expected = build(custom(builders.constants)).module, plainly(builders.constants)
    assert module.rates == expected.rates
    assert torch.equal(module.plain, expected.plain)
    assert torch.equal(module.nested["noise"][0], expected.nested["noise"][0])
    assert build(custom(builders.reads_random_values)).module.rates == plainly(builders.reads_random_values).rates


def test_tied_weights_stay_one_parameter():
    module = build(custom(builders.copies_and_ties)).module
    assert module["head"].weight is module["embed"].weight
    assert module["frozen"].weight is not module["embed"].weight


def test_building_and_materializing_leave_the_generators_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    expected = plainly(draws)
    plainly(lambda: None)
    model = build(custom(builders.generators))
    materialize(model)
    assert draws() == expected


def test_changing_a_materialized_tensor_changes_nothing_else():
    model = build(custom(builders.layers))
    for value in materialize(model).values():
        value.fill_(7)
    assert_starts_as(model, plainly(builders.layers))


def test_half_precision_weights_become_fp32_masters():
    model = build(custom(builders.half_precision))
    assert "bfloat16" in model.notes[0]
    assert_starts_as(model, plainly(builders.half_precision).float())


@pytest.mark.parametrize(
    "builder",
    [builders.loads_state_dict, builders.loads_by_assignment, builders.loads_through_numpy, builders.loads_in_threads],
)
def test_a_builder_that_loads_its_weights_keeps_them_with_a_notice(builder, tmp_path):
    torch.manual_seed(99)
    saved = builders.stack()
    torch.save(saved.state_dict(), tmp_path / "weights.pt")
    model = build(custom(builder, path=str(tmp_path / "weights.pt")))
    assert "built whole" in model.notes[0]
    assert_starts_as(model, saved)


def test_giving_up_on_deferring_leaves_the_builders_cache_right():
    builders.cached_noise.cache_clear()
    model = build(custom(builders.sparse_after_cache))
    assert "built whole" in model.notes[0]
    assert torch.equal(model.values["noise"].read(), builders.cached_noise.__wrapped__())


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (builders.shares_memory, "0.weight and 1.weight are different tensors on the same memory"),
        (builders.lazy, "lazy layers"),
        (builders.on_meta, "meta device"),
        (builders.broken, "builders.broken failed: RuntimeError: size mismatch"),
        (builders.no_module, "returned dict"),
    ],
)
def test_unusable_models_are_refused(builder, message):
    with pytest.raises(RefusedError, match=message):
        build(custom(builder))


MEASURE = """
import re
from tests.models import builders
from tests.models.helpers import whole, build, custom

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024

build(custom(builders.layers))
before = megabytes("VmRSS")
model = build(custom(builders.stack, width=2048, depth=32))
share = [model.values[name].read() for name in ("30.weight", "31.weight")]
print(megabytes("VmHWM") - before)
"""


def test_a_share_of_the_model_costs_only_its_own_memory():
    root = Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", MEASURE], cwd=root, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert 24 <= int(result.stdout) < 64  # the share is 32 MB of 512
