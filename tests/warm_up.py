"""Plans small models when imported, for a fork server to do once what every rank would otherwise repeat.

torch sets up its tracing lazily and caches each op's fake result, which is a third of what a short run costs.
"""

import gc
from functools import partial

import networkx  # noqa: F401  recomputation imports it on first use
import torch

from pipetrain.ir.mesh import Mesh
from pipetrain.trainer.build import plan_job
from tests import support, toys


def plan(model, *overrides):
    """For the first batch's shape, and with symbolic sizes for evaluation and training."""
    job = support.Scenario(model, toys.tokens())
    support._GIVEN.update(job.objects())
    variants = plan_job(job.config("data.prefetch=false", *overrides), Mesh({"pp": 2}), torch.device("cpu"))[2]
    for training in (True, False):
        variants.bind(toys.pad(toys.tokens(2, length=5), mask=False), 2, 0, training=training)
    support._GIVEN.clear()


if not torch.backends.cuda.is_built():  # there, a backward pass starts threads, which do not survive a fork
    plan(partial(toys.TinyLM, layers=1), "optim=adamw")
    plan(partial(toys.TinyLM, layers=1), "amp=bf16")
    plan(partial(toys.llama, num_hidden_layers=1))
    gc.collect()
