import dataclasses
import json
from html.parser import HTMLParser

import pytest

from pipetrain.ir.plan import Cost, Memory, Op, Role
from pipetrain.report.memory import memory_warning
from pipetrain.report.plan_text import comparison_rows
from pipetrain.report.plan_view import print_plan, print_summary, write_plan
from pipetrain.schedule import predict
from pipetrain.utils.formatting import collapse
from tests.schedule.reference import make_plan

MIB = 2**20
ODD_NAME = "[bold]<b>a&b</b>:smile:[/x]"


def model_plan(schedule="1f1b", ranks=2, microbatches=4, activations=MIB, cuts=None):
    units = [Cost(0.001, 0.001, 0.001, activations, activations / 2)] * (2 * ranks)
    settings = {"schedule": schedule, "ranks": ranks, "microbatches": microbatches, "cuts": cuts}
    plan = make_plan(units, buckets=[(0, ranks - 1)], **settings)
    stages = []
    for index, stage in enumerate(plan.stages):
        modules = [f"layers.{2 * index}.mlp", f"layers.{2 * index + 1}.mlp", ODD_NAME]
        details = {
            "parameters": {f"{module}.weight": ("replicate", "shard:0") for module in modules},
            "ops": tuple(Op("mm", role, module) for role in Role for module in modules),
            "memory": Memory(10 * MIB, 10 * MIB, 20 * MIB),
            "collectives": ("2 all-reduces",),
            "regions": ("region 0: 3 ops",),
        }
        stages.append(dataclasses.replace(stage, parameter_count=1234, forward_bytes=2048, **details))
    return dataclasses.replace(plan, stages=tuple(stages), notes=(ODD_NAME,))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)


def test_plan_json_has_the_documented_fields(tmp_path):
    write_plan(model_plan(), tmp_path, html=False)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]
    written = json.loads((tmp_path / "plan.json").read_text())
    assert (written["format"], written["schedule"]) == (1, "1f1b")
    assert (written["bubble"], written["step_seconds"]) == pytest.approx((0.2, 0.03))
    assert written["memory"][0]["activations"] == 4 * MIB
    stage = written["stages"][1]
    assert stage["pp_rank"] == 1
    assert stage["parameters"]["layers.2.mlp.weight"] == ["replicate", "shard:0"]
    assert stage["ops"][0].items() >= {"name": "mm", "role": "forward", "module": "layers.2.mlp"}.items()
    assert {"kind": "backward", "stage": 1, "microbatch": 3} in written["jobs"][1]
    assert all(job.keys() >= {"kind", "stage", "microbatch"} for job in written["jobs"][0])
    assert [job["kind"] for job in written["jobs"][0][-3:]] == ["reduce", "sync_scale", "optimize"]


def test_the_page_is_self_contained_and_keeps_names_as_text(tmp_path):
    write_plan(model_plan("zb_v"), tmp_path, html=True)
    page = Page((tmp_path / "plan.html").read_text())
    assert not {"src", "href"} & page.attributes
    assert ODD_NAME in page.texts
    assert page.tags.count("b") == 4  # the stages' own headings
    assert page.tags.count("figure") == 2
    assert {"zb_v (this plan)", "gpipe", "interleaved", "3W3"} <= set(page.texts)


def test_the_terminal_shows_every_part(capsys):
    print_plan(model_plan())
    text = capsys.readouterr().out
    for expected in (
        f"layers.{{2-3}}, {ODD_NAME}",
        "(dp replicate, tp shard:0) layers.{0-1}.mlp.weight",
        "3 ops: mm x3",
        "embed.weight, with stage 1",
        "2.0 KiB per microbatch to stage 1",
        "2 all-reduces",
        "region 0: 3 ops",
        "0F0 0send0>1",
        "FFFfffffff",
        "44.0 MiB",
        "zb_h1",
        "step 30 ms, bubble 20.00%",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("cuts", "expected"), [(None, ["1f1b (this plan)"]), ([1], ["1f1b (this plan)", "1f1b (other cuts)"])]
)
def test_the_plans_schedule_is_compared_again_only_at_other_cuts(cuts, expected):
    plan = model_plan(cuts=cuts)
    # Stages cost more than their units, which leave out weight casts and reductions.
    stages = [dataclasses.replace(stage, cost=dataclasses.replace(stage.cost, once=0.01)) for stage in plan.stages]
    plan = dataclasses.replace(plan, stages=tuple(stages))
    assert [name for name, *_ in comparison_rows(plan, predict(plan)) if name.startswith("1f1b")] == expected


def test_a_large_plan_stays_readable(capsys):
    plan = model_plan(ranks=16, microbatches=128)
    print_summary(plan)
    assert len(capsys.readouterr().out.splitlines()) <= 10
    print_plan(plan)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 400
    assert max(map(len, lines)) <= 160
    # The last rank idles while the pipeline fills and drains: 15 of 143 parts in all.
    load = next(line for line in reversed(lines) if line.startswith(" rank 15")).split()[-1]
    assert sum(".123456789#".index(mark) for mark in load) / 10 / len(load) == pytest.approx(128 / 143, abs=0.005)


def test_names_are_joined_by_their_first_index():
    names = ["h.0.w", "h.1.w", "h.2.w", "h.7.w", "h.3.e.1", "head", "0", "1", "l2.x", "v.01", "h.2x"]
    assert collapse(names) == ["h.{0-2,7}.w", "h.3.e.1", "head", "{0-1}", "l2.x", "v.01", "h.2x"]


def test_a_warning_names_the_rank_and_what_fills_it():
    assert memory_warning(dataclasses.replace(model_plan(), memory_limit=45 * MIB)) is None
    warning = memory_warning(dataclasses.replace(model_plan(), memory_limit=30 * MIB))
    assert "rank 0" in warning and "ranks 0-1" in warning and "44.0 MiB but has 30.0 MiB" in warning
