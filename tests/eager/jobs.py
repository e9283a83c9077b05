"""Trains many jobs in one launch, and compares each with its plain loop."""

import random
from dataclasses import replace
from functools import partial

import numpy

from pipetrain.ir.mesh import AXES, Mesh
from pipetrain.ir.plan import Job
from pipetrain.utils.errors import RefusedError
from tests import support


def _train_each(jobs, _, world):
    refusals, folder = {}, world.run_dir
    for name, (objects, config) in jobs.items():
        support._GIVEN.update(objects)
        world.mesh, world.run_dir = Mesh({axis: getattr(config.mesh, axis) for axis in AXES}), folder / name
        world.run_dir.mkdir(exist_ok=True)
        try:
            support._train_once(config, world)
        except RefusedError as error:
            if isinstance(world.activity, Job):  # the other ranks would wait for this one
                raise
            refusals[name] = str(error)
    return refusals


class Trained:
    """`jobs` maps a name to a scenario and its overrides. All must have the same number of ranks."""

    def __init__(self, folder, jobs, *common):
        self.folder, self._jobs = folder, {}
        for name, (job, *own) in jobs.items():
            overrides = {at.partition("=")[0]: at for at in ("data.prefetch=false", *common, *own)}.values()
            self._jobs[name] = job, job.config(*overrides)
        task = partial(_train_each, {name: (job.objects(), config) for name, (job, config) in self._jobs.items()})
        mesh = next(iter(self._jobs.values()))[1].mesh
        self.refusals = job.launch(folder, f"mesh.pp={mesh.pp * mesh.dp}", task=task)

    def assert_equals_plain(self, name, model=None):
        """`model` builds the plain loop's, if that is another."""
        assert name not in self.refusals, self.refusals[name]
        job, config = self._jobs[name]
        job = replace(job, model=model or job.model)
        random.seed(config.train.seed)
        numpy.random.seed(config.train.seed)
        ours, plain = support.Result.read(self.folder / name), support.train_plain(job, config)
        support.assert_same(ours, plain, 1e-3 if config.amp.kind == "fp32" else 5e-2)
