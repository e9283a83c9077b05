"""Python state that two calls on one batch do not show in their graphs, however large or deep it is."""

import array
import collections
import dataclasses
import datetime
import importlib
import inspect
import itertools
import random
import sys
import threading
import time
from time import monotonic

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset, default_collate

from pipetrain import load_config
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.side_effects.data_loading import watch_loading
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.loader import Loader
from pipetrain.ir.batch import FlatBatch
from pipetrain.trainer.build import build_objective
from pipetrain.utils.errors import RefusedError
from tests.toys import vectors

CPU = torch.device("cpu")
LARGE = 3_000_000  # elements, which are locked and not copied


class Scaled(nn.Module):
    """`scale(self, x)` gives a factor for its hidden layer."""

    def __init__(self, scale, state):
        super().__init__()
        self.scale, self.state = scale, state
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x, labels):
        hidden = self.first(x)
        return functional.cross_entropy(self.last(hidden * self.scale(self, hidden)), labels)


def objective(model):
    return build_objective(
        model, load_config(["data.train._target_=never.built", "data.eval._target_=never.built"]), CPU
    )


def capture(scale, state=None, sizes=(2,)):
    model = Scaled(scale, state)
    capturer = Capturer(objective(model), CPU)
    for size in sizes:
        capturer(FlatBatch.of(default_collate(vectors(size)), size), training=True)
    return model


def refused_at(function, message):
    lines, first = inspect.getsourcelines(function)
    line = first + next((index for index, text in enumerate(lines) if text.endswith("# here\n")), 0)
    return pytest.raises(RefusedError, match=rf"^\S*{function.__module__.split('.')[-1]}\.py:{line} .*{message}")


def draw(self, x):
    next(self.state)  # here
    return 1.0


def started(iterator, steps):
    collections.deque(itertools.islice(iterator, steps), 0)
    return iterator


def constant_for_long():
    yield from itertools.repeat(1.0, 100)  # here
    yield 0.5


@pytest.mark.parametrize(
    "make",
    [
        constant_for_long,
        lambda: started(itertools.cycle([1.0] * 9 + [0.5]), 12),
        lambda: map(float, itertools.chain(itertools.repeat(1, 50), [0])),
        lambda: iter(dict.fromkeys(range(50))),
        lambda: enumerate(numpy.ones(50)),
        lambda: iter([1.0]),
    ],
)
def test_an_iterator_is_refused(make):
    with pytest.raises(RefusedError, match=r"test_hidden_state\.py:\d+ .*carries state .* in state"):
        capture(draw, make())


def by_length(self, x):
    scale = 1.0 if len(self.state) < 100 else 0.5  # here
    self.state.append(x.detach())
    return scale


def by_rebuilt_length(self, x):
    self.state += (x.detach(),)
    return 1.0 if len(self.state) < 100 else 0.5  # here


def by_length_in_a_default(self, x, seen=([],)):
    seen[0].append(None)
    return 1.0 if len(seen[0]) < 100 else 0.5  # here


def by_entries(self, x):
    self.state[object()] = None
    return 1.0 if sum(1 for _ in self.state) < 100 else 0.5  # here


def by_members(self, x):
    self.state.add(object())
    return 1.0 if len(self.state) < 100 else 0.5  # here


def by_length_in_a_hook(self, x):
    x.register_hook(lambda gradient: self.state["seen"].append(1))
    return 1.0 if len(self.state["seen"]) < 100 else 0.5  # here


def by_what_is_left(self, x):
    return self.state.pop()  # here


def by_what_is_gone(self, x):
    self.state.discard(max(self.state))  # here
    return 1.0 if 5 in self.state else 0.5


def deep(self, x):
    self.state[999]["inner"][0].calls += 1  # here
    return 1.0


def in_an_array(self, x):
    self.state[-1] += 1  # here
    return 1.0


def past_the_lock(self, x):
    numpy.add.at(self.state, [5], 1)  # here
    return 1.0


def rebuilt(self, x):
    self.state = {"calls": (self.state["calls"][0] + 1,)}  # here
    return 1.0


def on_a_function(self, x):
    on_a_function.calls = getattr(on_a_function, "calls", 0) + 1  # here
    return 1.0


def on_a_parameter(self, x):
    self.first.weight.calls = getattr(self.first.weight, "calls", 0) + 1  # here
    return 1.0


def by_phase(self, x):
    self.state = self.state.following  # here
    return 1.0


def in_a_tensor(self, x):
    self.state = self.state + 1  # here
    return 1.0 if self.state < 100 else 0.5


def in_a_tensor_in_place(self, x):
    self.state = self.state or [torch.zeros(())]
    self.state[0].add_(1)  # here
    return 1.0 if self.state[0] < 100 else 0.5


def delayed(self, x):
    self.state.append(x.detach().mean())  # here
    return self.state[0]


@dataclasses.dataclass(slots=True)
class Record:
    calls: int = 0
    following: object = None


CARRIERS = [
    (by_length, list),
    (by_length, lambda: [0.0] * 1000),
    (by_length, lambda: collections.deque(maxlen=200)),
    (by_rebuilt_length, tuple),
    (by_length_in_a_default, list),
    (by_entries, dict),
    (by_members, set),
    (by_length_in_a_hook, lambda: collections.defaultdict(list)),
    (by_what_is_left, lambda: [0.5] + [1.0] * 500),
    (by_what_is_gone, lambda: set(range(50))),
    (deep, lambda: [{"inner": [Record()]} for _ in range(1000)]),
    (in_an_array, lambda: numpy.zeros(300)),
    (in_an_array, lambda: numpy.zeros(LARGE)),
    (in_an_array, lambda: array.array("d", [0] * 300)),
    (past_the_lock, lambda: numpy.zeros(LARGE)),
    (rebuilt, lambda: {"calls": (0,)}),
    (in_a_tensor, lambda: torch.tensor(0)),
    (in_a_tensor_in_place, list),
    (delayed, lambda: collections.deque([torch.ones(())] * 9, maxlen=9)),
    (on_a_function, list),
    (on_a_parameter, list),
    (by_phase, lambda: Record(following=Record(following=Record(following=Record())))),
]


@pytest.mark.parametrize(("scale", "make"), CARRIERS)
def test_state_is_refused_with_its_line(scale, make):
    with refused_at(scale, "carries state"):
        capture(scale, make())


def after_an_hour(self, x):
    return 1.0 if time.time() - self.state < 3600 else 0.5  # here


def after_a_day(self, x):
    return 1.0 if monotonic() - self.state < 86400 else 0.5  # here


def after_a_date(self, x):
    return 1.0 if datetime.datetime.now().year <= self.state.year + 1 else 0.5  # here


@pytest.mark.parametrize(
    ("scale", "clock"), [(after_an_hour, time.time), (after_a_day, monotonic), (after_a_date, datetime.date.today)]
)
def test_a_result_that_depends_on_the_clock_is_refused(scale, clock):
    with refused_at(scale, "reads the clock"):
        capture(scale, clock())


def unseeded(self, x):
    return 1.0 if self.state().random() < 2 else 0.5  # here


@pytest.mark.parametrize("make", [numpy.random.default_rng, random.Random, random.SystemRandom])
def test_a_new_unseeded_generator_is_refused(make):
    with refused_at(unseeded, "torch.rand"):
        capture(unseeded, make)


def set_by_short_batches(self, x):
    if len(x) == 1:
        self.state = 0.25  # here
    return 1.0 if len(x) == 1 else self.state or 1.0


def largest_so_far(self, x):
    self.state = max(self.state or 0, len(x))  # here
    return 1 / self.state


def filled_from_the_first_size(self, x):
    if self.state is None:
        self.state = torch.full((8,), 1 / len(x))  # here
    return self.state


def counted_for_one_shape(self, x):
    if len(x) == 1:
        return 1.0 if len(self.state or ()) < 100 else 0.5
    self.state = self.state if self.state is not None else []  # here
    self.state.append(1)
    return 1.0


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
@pytest.mark.parametrize(
    "scale", [set_by_short_batches, largest_so_far, filled_from_the_first_size, counted_for_one_shape]
)
def test_what_one_shape_sets_and_another_reads_is_refused(scale, sizes):
    capture(scale, sizes=sizes[:1])
    with refused_at(scale, "sets state for a batch of .* reads it"):
        capture(scale, sizes=sizes)


def table_that_grows(self, x):
    if self.state is None or len(self.state) < len(x):
        self.state = torch.arange(len(x))[:, None].cos()
    return self.state[: len(x)]


def table_for_each_size(self, x):
    return self.state.setdefault(len(x), torch.arange(len(x))[:, None] / len(x))


def records(self, x):
    start = time.perf_counter()
    self.state["hidden"].append(x.detach())
    self.state["seconds"] = self.state["seconds"] + [time.perf_counter() - start]
    self.size, self.table = len(x), torch.arange(len(x))
    return 1.0


def reads_data(self, x):
    return float(self.state[7][0]) + len(self.state)


def fills_an_array(self, x):
    if not self.state[0]:
        self.state[:] = 2
    return float(self.state[1])


@pytest.mark.parametrize(
    ("scale", "make"),
    [
        (table_that_grows, lambda: None),
        (table_for_each_size, dict),
        (records, lambda: collections.defaultdict(list)),
        (reads_data, lambda: [[index] for index in range(10_000)]),
        (reads_data, lambda: numpy.ones((LARGE, 1))),
        (fills_an_array, lambda: numpy.zeros(LARGE)),
    ],
)
def test_caches_records_and_data_are_accepted_and_left_as_they_were(scale, make):
    state = capture(scale, make(), sizes=(2, 3, 1)).state
    numpy.testing.assert_equal(state, make())
    assert not isinstance(state, numpy.ndarray) or state.flags.writeable


def test_a_thread_that_counts_by_itself_is_not_the_models_state():
    def scale(self, x):
        self.state.woken += 1  # as if the thread had woken during the call
        return 1.0

    monitor = threading.Thread()
    monitor.woken = 0
    assert capture(scale, monitor).state.woken > 1


LIBRARY = """
CALLS, WARNED = 0, False

def schedule():
    global CALLS
    CALLS += 1  # here
    return 1.0

def constant():
    global WARNED
    WARNED = True
    return 1.0

class Counter:
    calls = 0

    def tick(self):
        self.calls += 1  # here

class Schedule:
    def __init__(self):
        self.counter = Counter()

    def __call__(self):
        self.counter.tick()
        return 1.0
"""


def test_state_in_an_installed_package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    installed = importlib.import_module("installed")
    monkeypatch.setitem(sys.modules, "installed", sys.modules.pop("installed"))
    with refused_at(installed.schedule, "carries state .* installed.CALLS"):
        capture(lambda self, x: installed.schedule())
    with refused_at(installed.Counter.tick, "carries state .* state.counter.calls"):
        capture(lambda self, x: self.state(), installed.Schedule())
    capture(lambda self, x: installed.constant(), sizes=(2, 1))


def test_a_library_may_draw_while_it_is_imported_and_number_its_records(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "printing.py").write_text(
        "import itertools, random\nIDS = itertools.count(random.getrandbits(24))\nshow = lambda: next(IDS)"
    )
    monkeypatch.syspath_prepend(folder)

    def prints(self, x):
        import printing

        printing.show()
        return 1.0

    capture(prints, sizes=(2, 1))
    del sys.modules["printing"]
    with pytest.raises(RefusedError, match="draws or seeds"):
        capture(lambda self, x: prints(self, x) * random.random())
    del sys.modules["printing"]


SHARED = {"scale": 1.0, "loaded": 0}


class Rows(list):
    def __getitem__(self, index):
        SHARED["loaded"] += 1
        if index == 5:
            SHARED["scale"] = 0.5  # here
        return super().__getitem__(index)


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_global_that_the_dataset_sets_is_refused_if_the_model_reads_it(monkeypatch, prefetch):
    monkeypatch.setitem(SHARED, "scale", 1.0)
    watched = objective(Scaled(lambda self, x: SHARED["scale"], None))
    config, data = Config(), Data(Subset(ConcatDataset([Rows(vectors(8))]), range(8)), None, default_collate)
    config.data.prefetch, config.data.shuffle, config.train.batch_size = prefetch, False, 4
    watch_loading(data, watched)
    steps = Loader(data, config.data, config.train)
    next(steps)
    with refused_at(Rows.__getitem__, r"changes .*SHARED\.scale while data is loaded"):
        next(steps)
