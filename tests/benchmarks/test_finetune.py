import statistics
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.throughput import finetune, finetune_data, ours
from benchmarks.throughput.__main__ import main
from benchmarks.throughput.finetune_data import counted, length, pad, rows_by_step
from benchmarks.throughput.finetune_peers import DDP, EDITED, SINGLE_ROWS, SORTED, deal
from benchmarks.throughput.results import Results
from benchmarks.throughput.workloads import WORKLOADS

CELL = WORKLOADS["finetune"]


def test_the_rows_are_as_the_readme_says():
    rows = finetune_data.dataset(100, CELL.sequence, 1000)
    lengths = list(map(length, rows))
    assert statistics.median(lengths) == pytest.approx(80, rel=0.1) and max(lengths) == 480
    assert torch.tensor(lengths).log().std().item() == pytest.approx(0.7, rel=0.1)
    assert all(0.2 * length(row) - 1 < counted([row]) < 0.7 * length(row) + 1 for row in rows)
    assert CELL.head_share == pytest.approx(0.38, abs=0.01)


def test_each_peer_gets_every_row_once_and_sorting_shortens_the_slowest_rank():
    positions = dict.fromkeys([DDP, SORTED, EDITED, SINGLE_ROWS], 0)
    for rows in rows_by_step(CELL, 10):
        for name in positions:
            shares = deal(name, CELL, rows)
            assert sorted(id(row) for share in shares for each in share for row in each) == sorted(map(id, rows))
            positions[name] += max(sum(pad(each)["input_ids"].numel() for each in share) for share in shares)
    assert positions[SINGLE_ROWS] < max(positions[SORTED], positions[EDITED]) < 0.8 * positions[DDP]


def test_a_ratio_compares_the_same_steps(tmp_path):
    results = Results(tmp_path / "results")
    own = {"seconds": [1.0, 2.0, 9.0], "mesh": ""}
    contenders = {ours.SEARCH: own, DDP: {"seconds": [3.0, 9.0, 6.0]}, EDITED: own}
    results.add({"series": "", "cell": CELL.name, "contender": finetune.LABEL, "contenders": contenders})
    rows = finetune.table(results, [CELL], None).rows
    assert [row[-3:] for row in rows] == [["3.00", "1.50", "2.5: met"], ["1.00", "1.00", "1.1: missed"]]


@pytest.mark.parametrize("arguments", [["peers", "--cells=finetune"], ["finetune", "--cells=small"]])
def test_a_table_refuses_cells_that_its_peers_cannot_take(arguments, capsys):
    with pytest.raises(SystemExit):
        main([*arguments, "--report"])
    assert "takes none of these cells" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.slow
def test_every_contender_matches_a_plain_loop(tmp_path):
    path, cell, lora = tmp_path / "results", WORKLOADS["tiny-finetune"], WORKLOADS["tiny-lora"]
    assert main(["finetune", "--cells", cell.name, lora.name, "--steps=1", f"--results={path}"]) == 0

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**cell.model))
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for rows in rows_by_step(cell, 3):
        loss = model(**pad(rows)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    results = Results(path)
    for name in finetune.contenders(cell, []):
        assert results.latest(cell.name, name)[0]["losses"] == pytest.approx(expected, rel=1e-5), name
    peft, *own = (results.latest(lora.name, name)[0]["losses"] for name in finetune.contenders(lora, []))
    assert own == [pytest.approx(peft, rel=1e-6)] * 2 and peft[1] != pytest.approx(expected[1], rel=1e-3)
