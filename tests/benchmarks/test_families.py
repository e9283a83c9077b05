"""The benchmark of transformers' families: that it finds a difference, and what it makes of each outcome."""

import pytest

from benchmarks.families import __main__ as benchmark
from benchmarks.families.cases import NoLoss, find_case
from benchmarks.families.plain import differences, train_plain
from benchmarks.families.results import Outcome, Results, summary, tables


def test_a_wrong_update_is_found_and_other_rounding_is_not():
    case = find_case("llava", [])
    assert (case.layout, case.slots, case.lacks_media) == ("images", 16, False)
    microbatches = [case.microbatch(number) for number in range(4)]
    plain, rounded = train_plain(case, microbatches), train_plain(case, microbatches, scale=1.00002).run
    assert differences(train_plain(case, microbatches, scale=3.0).run, plain, rounded) == []
    name = "model.multi_modal_projector.linear_1.weight"
    first, second = plain.run.weights
    short = second | {name: first[name].lerp(second[name], 0.99)}
    (found,) = differences(plain.run._replace(weights=[first, short]), plain, rounded)
    assert found.startswith(f"in step 2, the update of {name} is off")


def test_a_backbone_has_no_loss():
    with pytest.raises(NoLoss):
        find_case("vitdet", [])


def test_the_share_counts_each_family_s_last_trial_and_every_failure(tmp_path):
    results = Results(tmp_path / "results.jsonl")
    facts = {"task": "CTC", "stages": "eager", "text_only": False, "seeds_itself": True}
    results.add("a", Outcome.FAILED, "it hung")
    results.add("a", Outcome.EQUAL, **facts)
    results.add("b", Outcome.FAILED, "it crashed\nTraceback")
    results.add("c", Outcome.NOT_BUILT, "it needs timm")
    assert summary(results.latest(), 5) == (
        "1 of 2 families (50.0%) equal plain PyTorch at pp=2: 0 as a graph and 1 in eager stages. "
        "Not built: 1. Model types not tried: 2."
    )
    rows = {"| CTC | eager | a‡ |", "| b | it crashed |", "| c | it needs timm |"}
    assert rows <= set(tables(results.latest()).splitlines())


@pytest.mark.slow
def test_a_run_goes_on_after_a_refusal_and_repeats_only_that_family(tmp_path, capsys):
    results = Results(tmp_path / "results.jsonl")
    assert benchmark.main(["longformer", "gpt2", "--capture=graph", f"--results={results.path}"]) == 1
    assert benchmark.main(["--failed", f"--results={results.path}"]) == 0
    trials = [(record["family"], record["outcome"], record.get("stages")) for record in results.records()]
    assert trials == [("longformer", "failed", None), ("gpt2", "equal", "graph"), ("longformer", "equal", "eager")]
    assert "2 of 2 families (100.0%)" in capsys.readouterr().out
