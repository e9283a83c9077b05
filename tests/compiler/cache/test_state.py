"""Each change that could alter a graph changes the key, and what no key covers is not cached."""

import functools
import importlib
import os
import sys
import types

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.compiler.cache import NotCached
from pipetrain.compiler.cache.state import StateDigest
from pipetrain.compiler.capture.gpu_attention import gpu_attention
from pipetrain.compiler.parallel import rules
from pipetrain.compiler.passes import simplify
from pipetrain.config.schema import AmpConfig
from pipetrain.objectives.model_loss import ModelLoss
from pipetrain.objectives.objective import Objective
from tests import toys

CELL = """
import functools, math, numpy, torch
from torch import nn
SCALE, TABLE = 2.0, {"a": [1, 2]}

def make(shift):
    return lambda x, power=1: x**power + shift

@functools.cache
def remembered():
    return 1.0

class Net(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.act, self.mask = nn.Linear(4, 4), make(1.0), torch.ones(4)
        self.array, self.names, self.step = numpy.ones(3), {"a", "b"}, functools.partial(round, ndigits=1)
        self.other = torch.zeros(4)

    def forward(self, x):
        import helpers_of_net
        return self.act(self.linear(x)) * SCALE * TABLE["a"][0] * math.pi * remembered() * helpers_of_net.RATE * 3
"""


def notebook(source=CELL):
    """Code that is in no file."""
    exec(compile(source, "<cell>", "exec"), namespace := {"__name__": "__main__"})
    return namespace


def digest(model, amp=None, loss=None, dropout=True):
    function = ModelLoss(loss, "labels", "auto", [])
    return StateDigest(Objective(function, loss, model, {}, amp or AmpConfig(), torch.device("cpu"), dropout), None)


@pytest.fixture(autouse=True)
def helpers(monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers_of_net", module := types.ModuleType("helpers_of_net"))
    module.RATE = 1.0


def shares_memory(net, *_):
    net.other = net.linear.bias.detach().zero_()


CHANGES = {
    "a global": lambda net, cell, patch: cell.update(SCALE=3.0),
    "a global's type": lambda net, cell, patch: cell.update(SCALE=2),
    "inside a global": lambda net, cell, patch: cell["TABLE"]["a"].reverse(),
    "a class attribute": lambda net, cell, patch: setattr(type(net), "gain", 2.0),
    "a closure": lambda net, cell, patch: setattr(net, "act", cell["make"](2.0)),
    "a default": lambda net, cell, patch: setattr(net.act, "__defaults__", (2,)),
    "a partial": lambda net, cell, patch: net.step.keywords.update(ndigits=2),
    "a set": lambda net, cell, patch: net.names.add("c"),
    "a filled cache": lambda net, cell, patch: cell["remembered"](),
    "a constant": lambda net, cell, patch: net.mask.data.mul_(2),
    "a view of a weight": shares_memory,
    "an array": lambda net, cell, patch: net.array.fill(2),
    "requires_grad": lambda net, cell, patch: net.linear.bias.requires_grad_(False),
    "a mode": lambda net, cell, patch: net.linear.eval(),
    "a dtype": lambda net, cell, patch: net.linear.double(),
    "a module's hook": lambda net, cell, patch: net.linear.register_forward_hook(lambda *args: 2 * args[2]),
    "a gradient's hook": lambda net, cell, patch: net.linear.bias.register_hook(torch.neg),
    "a module that forward imports": lambda net, cell, patch: setattr(sys.modules["helpers_of_net"], "RATE", 2.0),
    "Python's constant": lambda net, cell, patch: patch.setattr("math.pi", 3.0),
    "torch's method": lambda net, cell, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x),
    "torch's private function": lambda net, cell, patch: patch.setattr("torch._refs.add", lambda a, b: a),
    "pipetrain's function": lambda net, cell, patch: patch.setattr(simplify, "value", lambda node: None),
    "torch's flag": lambda net, cell, patch: patch.setattr(torch.backends.mkldnn, "enabled", False),
}


def test_each_change_to_the_model_or_its_code_changes_the_key(monkeypatch):
    first = digest(notebook()["Net"]()).own
    assert digest(notebook()["Net"]()).own == first  # with other weights, and other objects
    for name, change in CHANGES.items():
        with monkeypatch.context() as patch:
            patch.setattr(sys.modules["helpers_of_net"], "RATE", 1.0)
            cell = notebook()
            change(net := cell["Net"](), cell, patch)
            assert digest(net).own != first, name
    assert digest(notebook(CELL.replace("* 3", "* 4"))["Net"]()).own != first


def test_the_objective_and_what_surrounds_the_call_change_the_key():
    net = toys.TinyLM(layers=1)
    keys = [digest(net), digest(net, AmpConfig("bf16")), digest(net, dropout=False)]
    keys += [digest(net, loss=nn.CrossEntropyLoss(label_smoothing=share)) for share in (0.0, 0.1)]
    hooked = functools.partial(nn.modules.module.register_module_forward_hook, lambda *_: None)
    for surrounding in (gpu_attention, hooked, functools.partial(torch.autocast, "cpu")):
        with surrounding():
            keys.append(digest(net))
    assert len({key.own for key in keys}) == len(keys)


def test_a_library_that_is_patched_with_its_own_parts_changes_the_key(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.llama import modeling_llama as llama

    model = toys.llama(num_hidden_layers=1)
    first = digest(model).libraries()
    monkeypatch.setattr(rules, "_RULES", dict(reversed(rules._RULES.items())))  # its order differs between processes
    assert digest(toys.llama(num_hidden_layers=1)).libraries() == first
    for change in (
        lambda patch: patch.setattr(llama, "rotate_half", torch.neg),
        lambda patch: patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", llama.eager_attention_forward),
        lambda patch: patch.setattr(functional, "silu", functional.relu),
        lambda patch: patch.setattr("pipetrain.compiler.planner.recompute.SMALLEST_SAVING", 0.123),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert digest(model).libraries() != first


EDITS = {  # a source with a gap for a number
    "a context variable's default": "import contextvars; TABLE = contextvars.ContextVar('table', default=%d)",
    "a module's __getattr__": "import helpers_of_net; helpers_of_net.__getattr__ = lambda name: RATE; RATE = %d",
    "an attribute of torch's class": "patch.setattr(nn.Linear, 'act', %d, raising=False)",
    "a partial in a registry": "registry[0] = functools.partial(make, OmegaConf.create({'by': %d}))",
    "an object in a registry": "registry[0] = type('Own', (), {})(); registry[0].config = OmegaConf.create({'by': %d})",
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_an_unusual_place_changes_the_key(edit, monkeypatch):
    def key(number):
        registry = {}
        monkeypatch.setattr("pipetrain.compiler.cache.state.core_namespaces", functools.partial(list, [registry]))
        (cell := notebook()).update(patch=monkeypatch, registry=registry)
        exec(f"from omegaconf import OmegaConf; {EDITS[edit] % number}", cell)
        state = digest(cell["Net"]())
        return state.own, state.libraries()

    assert key(2) == key(2) != key(3)


@pytest.mark.parametrize("folder", ["my-packages", "site-packages"])
def test_an_edited_or_added_file_that_forward_imports_changes_the_key(folder, tmp_path, monkeypatch):
    """The first folder is the user's, whatever its name. In the second, a library is edited by hand."""
    files = {
        "outer/__init__.py": "def rate():\n    from outer import inner\n    return inner.rate()",
        "outer/inner.py": "import innermost\nrate = lambda: innermost.RATE * 1",
        "innermost.py": "RATE = 1",
    }
    (tmp_path / folder / "outer").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("pipetrain.compiler.cache.state.core_namespaces", list)

    def key(changed):
        for name, text in changed.items():
            (tmp_path / folder / name).write_text(text)
        importlib.invalidate_caches()
        cell = notebook(
            f"{CELL}        import optional\nimport outer.inner\nNet.rate = outer.rate".replace("return self", "self")
        )
        state = digest(cell["Net"]())
        keys = state.own, state.libraries()
        for name in ("outer", "outer.inner", "innermost"):
            del sys.modules[name]
        return keys

    edit = (
        {"innermost.py": "RATE = 2"} if folder == "my-packages" else {"outer/inner.py": files["outer/inner.py"] + "0"}
    )
    assert key(files) == key({}) != key(edit) != key({"optional.py": ""})


@pytest.mark.parametrize(
    "line, reason",
    [
        ("torch.initial_seed()", "uses initial_seed"),
        ("x.date.today()", "uses today"),
        ("extension", "compiled code of yours"),
        ("compiled(x)", "compiled code of yours"),
        ("globals()['SC' + str(x)]", "uses globals"),
        ("torch.ops.quantized.add(x, x)", "uses torch.ops.quantized"),
        ("next(NUMBERS)", "a generator, whose state cannot be read"),
        ("LARGE[0]", "too much data"),
    ],
)
def test_what_no_key_covers_is_not_cached(line, reason):
    cell = notebook(f"{CELL}\nNet.forward = lambda self, x: {line}")
    cell |= {"NUMBERS": (at for at in os.sep), "LARGE": numpy.broadcast_to(0.0, 1 << 30)}
    cell |= {"extension": types.ModuleType("extension"), "compiled": [].count}
    cell["extension"].__file__, cell["compiled"].__module__ = "/build/extension.so", "extension"
    torch.ops.quantized  # noqa: B018
    with pytest.raises(NotCached, match=reason):
        digest(cell["Net"]())
