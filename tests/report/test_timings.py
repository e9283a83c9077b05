import json
import re

from pipetrain.ir.plan import Cost, Job, Kind, Plan, Stage
from pipetrain.report.timings import compare
from tests import support, toys


def test_a_run_traces_the_chosen_steps_and_compares_times(tmp_path, capfd):
    settings = "train.steps=4", "log.trace_steps=[2,4,9]", "pipeline.schedule=zb_v"
    support.Scenario(toys.TinyLM, toys.tokens(), eval_samples=toys.tokens(4)).train(tmp_path, *settings)
    out, err = capfd.readouterr()
    assert len(re.findall(r"stage \d on rank \d: planned .+s, measured .+s", out)) == 4
    assert 0 < float(re.search(r"bubble: planned .+%, measured (.+)%", out)[1]) < 100
    assert "did not trace [9]" in err

    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {event["args"]["step"] for event in events} == {2, 4}
    for rank, jobs in enumerate(json.loads((tmp_path / "plan.json").read_text())["jobs"]):
        own = [event for event in events if (event["pid"], event["args"]["step"]) == (rank, 4)]
        whole = [event for event in own if event["tid"] == 2]
        assert [(event["cat"], event["args"]["microbatch"]) for event in whole] == [
            (job["kind"], job["microbatch"]) for job in jobs
        ]
        around = {event["name"]: event for event in whole}
        computing = [event for event in own if event["tid"] == 1]
        assert sum(event["cat"] == "forward" for event in computing) == 8
        for event in computing:
            assert around[event["name"]]["ts"] <= event["ts"] and event["dur"] <= around[event["name"]]["dur"]


def test_the_measured_bubble_is_the_idle_share_of_all_ranks():
    stages = tuple(Stage(rank, Cost(1, 1, 1, once=1)) for rank in range(2))
    plan = Plan("gpipe", 1, stages, tuple((Job(Kind.FORWARD, at, 0), Job(Kind.BACKWARD, at, 0)) for at in range(2)))
    assert list(compare(plan, [{0: 2.0, "update": 1.0, "step": 10.0}, {1: 4.0, "update": 1.0, "step": 10.0}])) == [
        "stage 0 on rank 0: planned 4, measured 3",
        "stage 1 on rank 1: planned 4, measured 5",
        "whole step: planned 7, measured 10",
        "bubble: planned 42.9%, measured 60.0%",
    ]
