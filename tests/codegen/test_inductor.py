from functools import partial
from unittest import mock

import pytest
import torch
from torch.fx import Graph

from pipetrain.codegen import inductor
from pipetrain.ir.graph import Origin
from pipetrain.ir.program import Program
from pipetrain.trainer import loop
from pipetrain.utils import torch_private
from tests import toys
from tests.support import Result, Scenario, assert_same, train_plain

aten = torch.ops.aten

ON = "compile.enabled=true"


def counted(config, world, compile_graph=None):
    """Trains, and returns how often rank 0 compiled, and what it said."""
    with (
        mock.patch.object(
            torch_private, "inductor_compile", wraps=compile_graph or torch_private.inductor_compile
        ) as spy,
        mock.patch.object(inductor, "notice") as notice,
    ):
        loop.train(config, world)
    return spy.call_count, [call.args[0] for call in notice.call_args_list if "Compiling" not in call.args[0]]


@pytest.mark.slow
def test_equals_plain_and_more_blocks_need_no_more_compilations(tmp_path):
    counts = []
    for layers in (3, 8):
        job, settings = (
            Scenario(partial(toys.TinyLM, layers), toys.tokens(16)),
            ("mesh.pp=1", "pipeline.schedule=zb_h1"),
        )
        counts.append(job.launch(tmp_path / str(layers), ON, *settings, task=counted))
        assert_same(Result.read(tmp_path / str(layers)), train_plain(job, job.config(*settings)), 1e-3)
    assert counts[0] == counts[1] == (counts[0][0], [])
    assert counts[0][0] > 0


@pytest.mark.slow
def test_changing_lengths_and_dropout_give_the_uncompiled_result(tmp_path):
    samples = toys.tokens(16, length=[5, 5, 9, 9, 7, 7, 12, 12, 6, 6, 3, 3])
    job = Scenario(partial(toys.TinyLM, layers=1, dropout=0.5), samples, partial(toys.pad, mask=False))
    first, _ = job.launch(tmp_path / "one", ON, "train.steps=1", "train.batch_size=4", task=counted)
    assert job.launch(tmp_path / "on", ON, task=counted) == (first, []), "a new length was compiled again"
    uncompiled = job.train(tmp_path / "off")
    uncompiled.start = train_plain(job, job.config()).start
    uncompiled.metrics = [{name: line[name] for name in ("loss", "grad_norm")} for line in uncompiled.metrics]
    assert_same(Result.read(tmp_path / "on"), uncompiled, 1e-3)


@pytest.mark.slow
def test_without_a_compiler_it_says_so_once(tmp_path, capfd):
    def task(config, world):
        from torch._inductor import config as inductor

        inductor.cpp.cxx = (str(tmp_path / "missing"),)  # as CXX would, which needs a new fork server
        return loop.train(config, world)

    job = Scenario(partial(toys.TinyLM, layers=1), toys.tokens(16))
    job.launch(tmp_path, ON, "launch.device=cpu", task=task)
    assert_same(Result.read(tmp_path), train_plain(job, job.config()), 1e-3)
    assert capfd.readouterr().err.count("found no C++ compiler") == 1


def test_a_failure_is_reported_and_the_subgraph_runs_uncompiled(tmp_path):
    def fail(*_):
        raise RuntimeError("no lowering")

    job = Scenario(toys.TinyLM, toys.tokens(16))
    attempts, said = job.launch(tmp_path, ON, "mesh.pp=1", task=partial(counted, compile_graph=fail))
    assert len(said) == attempts > 0
    assert all("runs uncompiled. RuntimeError: no lowering" in message for message in said)
    assert_same(Result.read(tmp_path), train_plain(job, job.config()), 1e-3)


@pytest.mark.parametrize("opaque", [False, True])
def test_kernels_are_traced_unless_opaque_and_strides_are_checked(opaque):
    real_calls = []

    def kernel(tensor):
        real_calls.extend([tensor] if type(tensor) is torch.Tensor else [])
        return tensor * 2

    kernel.opaque = opaque
    graph = Graph()
    chain = [graph.placeholder("x")]
    for target in (aten.neg.default, aten.neg.default, kernel):
        chain.append(graph.call_function(target, (chain[-1],)))
    for node in chain:
        node.meta.update(val=torch.empty(3, 3), origin=Origin(0, "", backward=False))
    function = inductor.InductorCompiler().build(Program(tuple(chain[1:]), frozenset(), sends=(chain[-1],)), "test")
    square = torch.arange(9.0).view(3, 3)
    for x in (square, square.t()):
        assert torch.equal(function({"x": x}, {})[0], x * 2)
    assert len(real_calls) == 2 * opaque
