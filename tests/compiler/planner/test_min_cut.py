import math
import random

import networkx

from pipetrain.compiler.planner.min_cut import sink_side


def test_it_is_the_cut_that_networkx_finds():
    for seed in range(200):
        draw = random.Random(seed)
        edges = [("source", vertex, draw.randrange(6)) for vertex in draw.sample(range(12), 5)]
        edges += [(vertex, "sink", draw.choice([3, math.inf])) for vertex in draw.sample(range(12), 3)]
        pairs = sorted({tuple(draw.sample(range(12), 2)) for _ in range(20)})
        edges += [(*pair, draw.choice([1, 2, 4, math.inf])) for pair in pairs]
        network = networkx.DiGraph()
        network.add_weighted_edges_from(edges, weight="capacity")
        assert sink_side(edges, "source", "sink") == networkx.minimum_cut(network, "source", "sink")[1][1]
