import pytest
import torch

from tests.graph_stand_in import Graph, Pool, capture


def test_capture_computes_nothing_and_replay_overwrites():
    graph, x, total, factor = Graph(), torch.ones(3), torch.zeros(3), 2
    with capture(graph):
        y = x * factor
        total.add_(y)
    assert y.isnan().all() and not total.any()
    graph.replay()
    assert y.tolist() == [2, 2, 2]
    seen, x, factor = x.fill_(3), torch.zeros(3), 10
    graph.replay()
    assert (y.tolist(), total.tolist()) == ([6, 6, 6], [8, 8, 8])
    del seen
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero, lambda _: torch.manual_seed(12345)])
def test_capture_refuses_work_on_the_host(wait):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="captur"), capture(Graph()):
        wait(x)


def test_graphs_in_one_pool_ruin_each_other_out_of_order():
    pool, first, second, x = Pool(), Graph(), Graph(), torch.ones(3)
    with capture(first, pool):
        y = (x + 1) * 2
    with capture(second, pool):
        z = x * 7
    first.replay()
    second.replay()
    assert (y.tolist(), z.tolist()) == ([4, 4, 4], [7, 7, 7])
    first.replay()
    assert z.tolist() == [2, 2, 2]
