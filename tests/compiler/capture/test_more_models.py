"""Ways of writing a model that torch's own tracing refuses, or would plan again for every length."""

import inspect
from functools import partial

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.torch_private import FakeTensorMode
from tests.support import Result, Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import VOCABULARY, TinyLM, pad, tokens

COLLATE = partial(pad, mask=False)
SAMPLES = tokens(8, length=[5, 4, 3, 7, 8, 6, 9, 2])
OVERRIDES = "train.microbatch_size=2", "pipeline.schedule=zb_h1"


class Around(TinyLM):
    """Calls `act(self, hidden, input_ids)` between the embedding and the head."""

    def __init__(self, act, make=None):
        super().__init__(layers=0, width=8)
        self.act, self.inner = act, make() if make else nn.Linear(8, 8)

    def hidden(self, input_ids):
        return self.act(self, self.embed(input_ids), input_ids)


def train_and_count(config, world):
    from pipetrain.compiler.variant_cache import VariantCache
    from pipetrain.trainer import loop

    with pytest.MonkeyPatch.context() as patch:
        bind, caches = VariantCache.bind, set()
        patch.setattr(VariantCache, "bind", lambda self, *args, **named: caches.add(self) or bind(self, *args, **named))
        loop.train(config, world)
    return caches.pop().planned


def test_a_symbolic_size_is_a_number_to_the_model(tmp_path):
    def by_type(model, x, ids):
        return x / ids.shape[1] if isinstance(ids.shape[1], int) and isinstance(ids.shape[1] / 2, float) else x

    assert graphs_needed(tmp_path, by_type) == 1


def test_state_that_one_length_leaves_for_another_is_seen_where_lengths_vary(tmp_path):
    def by_first_length(model, x, ids):
        return x / vars(model).setdefault("first_length", ids.shape[1])

    job = Scenario(partial(Around, by_first_length), SAMPLES, COLLATE)
    assert_same(job.train(tmp_path, *OVERRIDES), train_plain(job, job.config(*OVERRIDES)), 1e-3)


def graphs_needed(run_dir, act, make=None):
    """How many graphs served four lengths, once training is seen to equal plain PyTorch's."""
    job = Scenario(partial(Around, act, make), SAMPLES, COLLATE)
    count = job.launch(run_dir, *OVERRIDES, task=train_and_count)
    assert_same(Result.read(run_dir), train_plain(job, job.config(*OVERRIDES)), 1e-3)
    return count


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_more_models.py:{first + next(at for at, line in enumerate(lines) if '# here' in line)}"


def recurrent(self, x, _):
    output, last = self.inner(x)
    return output + sum(state.mean() for state in last)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.LSTM, 8, 6, 2, batch_first=True, bidirectional=True, proj_size=4),
        partial(nn.GRU, 8, 8, bias=False),
        partial(nn.RNN, 8, 8, nonlinearity="relu", batch_first=True),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_a_recurrent_layer_has_one_graph_for_all_lengths(tmp_path, make):
    assert graphs_needed(tmp_path, recurrent, make) == 2  # torch keeps lists in it, so the first shape has its own


def test_a_mask_that_torch_inspects_has_one_graph_for_all_lengths(tmp_path):
    def encoder():
        layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
        return nn.TransformerEncoder(layer, 1)

    def masked(self, x, _):
        return self.inner(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))

    assert graphs_needed(tmp_path, masked, encoder) == 1


def test_a_branch_on_a_tensor_of_positions_has_a_graph_for_each_outcome(tmp_path):
    def rescaled(self, x, _):
        return self.inner(x) * 3 if torch.arange(x.shape[1]).max() > 6 else self.inner(x)

    assert graphs_needed(tmp_path, rescaled) == 2


def last_by_length(self, x, _):
    return x + self.inner(x[..., None, x.shape[1] - 1, :])


def tensors_as_numbers(self, x, ids):
    x, row = self.inner(x), ids[0, 0] % 3
    x[0, row].mul_(2)
    x[1, row + 1 :] = self.inner.bias
    sums = x.new_zeros(ids.max() + 1, 8).index_add(0, ids.flatten(), x.flatten(0, 1))
    return x + x[1, -row] + sums[ids]


def with_distributions(self, x, _):
    x = self.inner(x)
    joint = distributions.MultivariateNormal(x[:, 0], x.mT @ x + torch.eye(8))
    divergence = distributions.kl_divergence(distributions.Normal(x, x.exp()), distributions.Normal(0.0, 1.0))
    return divergence.tanh() + x * joint.log_prob(x[:, 1]).mean() / 20


def linear_algebra(self, x, _):
    return x @ torch.inverse(self.inner.weight + 2 * torch.eye(8))


def alignment_loss(self, x, ids):
    scores, lengths = self.inner(x).log_softmax(-1).transpose(0, 1), torch.full((2,), x.shape[1])
    return x * functional.ctc_loss(scores, ids[:, :2] % 7 + 1, lengths, ids[:, 0] % 2 + 1) / 10


def checks_that_hold(self, x, ids):
    if torch.isnan(x).any() or not (ids >= 0).all():
        raise ValueError(f"bad ids {ids}")
    if ids.max().item() >= VOCABULARY:
        raise IndexError
    return x * functional.gaussian_nll_loss(self.inner(x), x, x.exp() + 1)


@pytest.mark.parametrize(
    "act", [last_by_length, tensors_as_numbers, with_distributions, linear_algebra, alignment_loss, checks_that_hold]
)
def test_equal_to_plain_with_one_graph_for_all_lengths(tmp_path, act):
    assert graphs_needed(tmp_path, act) == 1


def test_what_cannot_be_traced_with_symbolic_sizes_has_a_graph_for_each_length(tmp_path):
    def by_table(self, x, _):
        return self.inner(x) * {length: 1 / length for length in range(1, 10)}[x.shape[1]]

    assert graphs_needed(tmp_path, by_table) == 4


def test_a_buffer_that_each_call_overwrites_carries_no_state(tmp_path):
    def overwritten(self, x, _):
        self.scales = getattr(self, "scales", torch.arange(8.0))
        return self.inner(x + self.inner.scale.copy_(self.scales / x.shape[1]))

    def with_buffer():
        layer = nn.Linear(8, 8)
        layer.register_buffer("scale", torch.zeros(8))
        return layer

    model = partial(Around, overwritten, with_buffer)
    assert_equals_plain(tmp_path, model, tokens(8), eval_samples=tokens(2))


def check_of_a_tensor(self, x, ids):
    if ids.eq(0).sum() > 5:  # here
        raise ValueError
    return self.inner(x)


def check_of_a_number(self, x, ids):
    if not ids.eq(0).sum().item() <= 5:  # here
        raise ValueError
    return self.inner(x)


@pytest.mark.parametrize("act", [check_of_a_tensor, check_of_a_number])
def test_a_check_that_fails_for_a_later_batch_ends_the_run(tmp_path, act):
    with pytest.raises(RunError, match=f"{line_of(act)} failed"):
        Scenario(partial(Around, act), SAMPLES, COLLATE).train(tmp_path, *OVERRIDES)


def raises_only_sometimes(self, x, ids):
    if ids.any():  # here
        if self.inner is None:
            raise ValueError
        x = -x
    return self.inner(x)


def returns_early(self, x, ids):
    if ids.max().item() > 3:  # here
        return self.inner(x)
    for _ in range(2):
        x = self.inner(x)
    return x


def packed(self, x, ids):
    return nn.utils.rnn.pack_padded_sequence(x, ids.ne(0).sum(1), batch_first=True, enforce_sorted=False)  # here


def divides_in_fp64(self, x, ids):
    torch.set_default_dtype(torch.float64)
    thirds = ids / 3  # here
    torch.set_default_dtype(torch.float32)
    return x + thirds[..., None].float()


@pytest.mark.parametrize("act", [raises_only_sometimes, returns_early, packed, divides_in_fp64])
def test_what_is_more_than_a_check_is_refused(act):
    with pytest.raises(RefusedError, match=rf"{line_of(act)} .*(branches on a tensor's value|packs sequences|default)"):
        Scenario(partial(Around, act), SAMPLES, COLLATE).plan(*OVERRIDES, "pipeline.capture=graph")
    assert torch.get_default_dtype() == torch.float32


def test_repeated_layers_are_worked_out_once(monkeypatch):
    def fake_products(layers):
        calls.clear()
        Scenario(partial(TinyLM, layers=layers), tokens()).plan()
        return calls.count(torch.ops.aten.mm.default)

    calls, dispatch = [], FakeTensorMode.dispatch
    monkeypatch.setattr(
        FakeTensorMode, "dispatch", lambda self, op, *rest: calls.append(op) or dispatch(self, op, *rest)
    )
    assert fake_products(2) >= fake_products(5) > 0
