"""Python state through JSON and bytes, from one copy of a model into another."""

import enum
import json
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, redo, undo
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.python_state.saving import SavedState

Pair = namedtuple("Pair", "first second")
Phase = enum.Enum("Phase", "WARM COLD")
CPU = torch.device("cpu")


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item

    def __repr__(self):
        return f"Slotted({self.item!r})"


def built():
    module = nn.Linear(2, 2)
    module.entries, module.table, module.gone = [1, 2, 3], {"kept": 1, 5: 2}, 1
    python = PythonState.of_model(module, None, copy_arrays=True)
    return module, SavedState(Moment(python, ()), Labels(python))


def value(draw, depth=3):
    leaves = [None, True, 2**70, -0.0, float("inf"), 1j, "é", b"\xff", range(3), Phase.COLD, torch.bfloat16]
    leaves += [numpy.float32(draw.random()), numpy.arange(6).reshape(2, 3).T, torch.Size([2]), {1, 2}, Counter("aab")]
    leaves += [torch.tensor(draw.random(), dtype=torch.bfloat16), torch.zeros(0, 2), torch.tensor([True]).expand(2)]
    if not depth:
        return draw.choice(leaves)
    one, other = value(draw, depth - 1), value(draw, draw.randrange(depth))
    made = [[one, other], (one,), Pair(one, other), {(1, "a"): one}, OrderedDict(b=one, a=other), deque([one], 4)]
    return draw.choice([*made, defaultdict(list, key=one), SimpleNamespace(name=one), Slotted(one)])


@pytest.mark.parametrize("seed", range(20))
def test_values_come_back_as_they_were(seed):
    (first, saved), (second, loading) = built(), built()
    first.new, first.table[5] = value(random.Random(seed)), value(random.Random(-seed))
    first.entries[1:] = [first.new]
    del first.gone
    text, data, lost = saved.save([seed], ())
    assert (lost, loading.load(text, data, CPU)) == ([], ([seed], []))
    assert repr((second.new, second.table, second.entries)) == repr((first.new, first.table, first.entries))
    assert second.entries[1] is second.new and not hasattr(second, "gone")


def test_new_generators_go_on_and_references_to_the_model_stay_references():
    (first, saved), (second, loading) = built(), built()
    first.made = random.Random(1), numpy.random.default_rng(2), numpy.random.RandomState(3), torch.Generator()
    first.alias = [first.weight, first.entries]
    loading.load(*saved.save(None, ())[:2], CPU)
    assert [at.random() for at in second.made[:3]] == [at.random() for at in first.made[:3]]
    assert torch.rand(1, generator=second.made[3]) == torch.rand(1, generator=first.made[3])
    assert second.alias[0] is second.weight and second.alias[1] is second.entries


def test_what_cannot_be_saved_is_named_and_takes_its_flag_with_it():
    (first, saved), (second, loading) = built(), built()
    first.hook, first.view, first.is_set_up, first.calls = lambda: 0, first.weight.t(), True, 3
    text, data, lost = saved.save(None, {"is_set_up"})
    loading.load(text, data, CPU)
    assert lost == ["hook", "view"] and second.calls == 3 and not hasattr(second, "is_set_up")


@pytest.mark.parametrize("name", [f"{os.getcwd.__module__}:getcwd", "builtins:eval", "this:s"])
def test_a_file_cannot_name_any_function_or_import_a_module(name):
    module, loading = built()
    text = json.dumps({"entries": [["act", "", "items", 0, [["act", ["named", name]]]]], "extra": None})
    assert loading.load(text.encode(), b"", CPU) == (None, ["act"]) and not hasattr(module, "act")


def shuffle(holder, draw):
    """Adds, removes and moves a few entries."""
    for key in draw.choices([0, 1, 5, 6, "a", "b", (1, 2)], k=3):
        if isinstance(holder, set):
            holder ^= {key}
        else:
            item = holder.pop(key, 1)
            holder |= {key: item} if draw.random() < 0.7 else {}


@pytest.mark.parametrize("kind", [set, dict, OrderedDict])
def test_a_sets_members_and_a_dicts_order_are_saved_undone_and_redone(kind):
    def made():
        module = nn.Identity()
        module.held = kind(dict.fromkeys([5, "a", 6, "b"], 1))
        moment = Moment(python := PythonState.of_model(module, None), ())
        return module.held, moment, SavedState(moment, Labels(python))

    form = set if kind is set else lambda holder: list(holder.items())
    for seed in range(40):
        (first, moment, saved), (second, _, loading) = made(), made()
        before = form(first)
        shuffle(first, random.Random(seed))
        after, changes = form(first), moment.changes()
        loading.load(*saved.save(None, ())[:2], CPU)
        assert form(second) == after
        undo(changes)
        assert form(first) == before
        redo(changes)
        assert form(first) == after
