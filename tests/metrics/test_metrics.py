import pytest
import torch
from torch import nn

from pipetrain.ir.mesh import Mesh
from pipetrain.metrics.metric import Metric, MetricInputs, register
from pipetrain.trainer.build import plan_job
from pipetrain.utils.errors import RefusedError
from tests.support import Scenario


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 6))

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.layers(x), labels)


def rows(count):
    generator = torch.Generator().manual_seed(count)
    return [{"x": torch.randn(4, generator=generator), "labels": -100 if at == 3 else at % 6} for at in range(count)]


class TopTwo(Metric):
    name, sums = "top_two", ("hits", "counted")

    def update(self, inputs):
        hits = inputs.scores.topk(2, dim=1).indices == inputs.labels[:, None]
        return {"hits": hits.sum(), "counted": (inputs.labels != inputs.ignore_index).sum()}

    def compute(self, sums):
        return sums["hits"] / sums["counted"]


def test_a_registered_metric_covers_a_set_that_the_mesh_does_not_divide(tmp_path):
    def train(config, world):
        from pipetrain.trainer import loop

        register(TopTwo)
        return loop.train(config, world)

    job, model = Scenario(Classifier, rows(16), eval_samples=rows(37)), Classifier()
    result = job.train(tmp_path, "mesh.tp=2", task=train)
    model.load_state_dict(result.weights)
    batch = torch.utils.data.default_collate(job.eval_samples)
    scores = model.layers(batch["x"])
    ranks = [row.argsort(descending=True).tolist().index(at) for row, at in zip(scores, batch["labels"]) if at >= 0]
    assert result.metrics[-1]["eval_accuracy"] == ranks.count(0) / 36
    assert result.metrics[-1]["eval_top_two"] == (ranks.count(0) + ranks.count(1)) / 36 > ranks.count(0) / 36
    eager = TopTwo().update(MetricInputs({}, torch.tensor(36.0), scores, batch["labels"]))
    assert eager["hits"] == ranks.count(0) + ranks.count(1)


@pytest.mark.parametrize(
    ("hits", "cause"),
    [
        (lambda inputs: inputs.scores.exp_().sum(), "in place"),
        (lambda inputs: inputs.scores.sum() * inputs.labels.max().item(), "needs a tensor's values"),
        (lambda inputs, other=torch.ones(()): inputs.scores.sum() * other, "does not follow from its inputs"),  # noqa: B008
    ],
)
def test_a_metric_that_a_graph_cannot_hold_is_refused(monkeypatch, hits, cause):
    metric = TopTwo()
    metric.update = lambda inputs: {"hits": hits(inputs), "counted": inputs.weight}
    monkeypatch.setattr("pipetrain.compiler.passes.metrics.select_metrics", lambda *_, **__: [metric])
    job = Scenario(Classifier, rows(16), eval_samples=rows(4))
    monkeypatch.setattr("tests.support._GIVEN", job.objects())
    with pytest.raises(RefusedError, match=f"metric top_two.*{cause}"):
        plan_job(job.config("data.prefetch=false"), Mesh({"pp": 2}), torch.device("cpu"), command="eval")
