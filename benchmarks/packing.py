"""How the time of a packed step grows with its rows, and how it compares with the padded step's.

    python benchmarks/packing.py [--rows 4 8 16 32] [--longest 512] [--rounds 2] [OVERRIDES]

A small Llama trains on one rank, on one microbatch a step. Of every four rows one is the longest, and the four together
are half padding. Packed and padded runs take turns, and each figure is the median of their steps after the first two.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from pipetrain import load_config, train

GROWTH_LIMIT = 1.25  # of the time for a token, from the fewest rows to the most
SIXTEENTHS = (16, 2, 5, 9)  # of the longest row
VOCABULARY, WARM_UP = 8192, 2


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, use_cache=False, **sizes))


def samples(rows: int, longest: int) -> list[dict[str, torch.Tensor]]:
    ids = torch.randint(VOCABULARY, (rows, longest), generator=torch.Generator().manual_seed(0))
    masks = [torch.arange(longest) < longest * SIXTEENTHS[row % 4] // 16 for row in range(rows)]
    return [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)}
        for row, mask in zip(ids, masks)
    ]


def step_seconds(rows: int, is_packed: bool, args: argparse.Namespace) -> list[float]:
    module = Path(__file__).stem
    settings = [f"model._target_={module}.llama", f"data.train._target_={module}.samples", f"data.packing={is_packed}"]
    settings += [f"+data.train.rows={rows}", f"+data.train.longest={args.longest}", "mesh.pp=1"]
    settings += [f"train.batch_size={rows}", f"train.microbatch_size={rows}", f"train.steps={WARM_UP + args.steps}"]
    with tempfile.TemporaryDirectory() as folder:
        train(load_config([*settings, *args.overrides]), folder)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step_seconds"] for line in lines[WARM_UP:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    table, per_token = (
        ["| Rows | Tokens | Packed | For 1,000 tokens | Padded | Packed / padded |", "|---" * 6 + "|"],
        [],
    )
    for rows in args.rows:
        times: dict[bool, list[float]] = {True: [], False: []}
        for is_packed in (True, False) * args.rounds:
            times[is_packed] += step_seconds(rows, is_packed, args)
        packed, padded = map(statistics.median, times.values())
        tokens = sum(int(sample["attention_mask"].sum()) for sample in samples(rows, args.longest))
        per_token.append(packed / tokens)
        figures = f"{packed:.3f} s | {1000 * per_token[-1]:.3f} s | {padded:.3f} s | {packed / padded:.2f}"
        table.append(f"| {rows} | {tokens:,} | {figures} |")
    growth = per_token[-1] / per_token[0]
    print(*table, f"time for a token x{growth:.2f} (limit {GROWTH_LIMIT})", sep="\n")
    sys.exit(growth >= GROWTH_LIMIT)


if __name__ == "__main__":
    main()
