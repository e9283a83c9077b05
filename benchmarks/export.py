"""The peak memory of `pipetrain export`, against the size of the model and of a shard.

    python benchmarks/export.py [--width 1024] [--layers 16] [--shard-gb 0.1]

A random Llama trains for one step, and then LoRA on it does. Each export is a process of its own, whose peak of
resident memory the kernel reports (Linux). The peak of the same export of a tiny model, which is that of the libraries,
is subtracted. This script imports no torch, because a child's peak starts from its parent's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PIPETRAIN = sys.executable, "-m", "pipetrain"
EXPORTS = [
    ("whole", []),
    ("whole", ["export.dtype=bf16"]),
    ("lora", ["export.merge_lora=true"]),
    ("lora", ["export.merge_lora=true", "export.dtype=bf16"]),
]


def train(folder: Path, width: int, layers: int) -> None:
    sizes = f"hidden_size:{width},intermediate_size:{3 * width},num_hidden_layers:{layers},vocab_size:{8 * width}"
    data = "data=text", "data.path=python:docs", "data.tokenizer=bytes", "data.seq_len=8", "data.eval_fraction=0"
    step = "model=hf", "mesh.pp=1", "optim=sgd", "train.steps=1", "train.batch_size=2"
    runs = {
        "whole": [f"+model.config={{model_type:llama,num_attention_heads:2,{sizes}}}"],
        "lora": [f"model.name={folder}/whole/model", "model.lora.rank=8", "model.lora.targets=all-linear"],
    }
    for name, model in runs.items():
        command = *PIPETRAIN, *step, *data, *model, f"hydra.run.dir={folder / name}"
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def export(run: Path, settings: list[str]) -> tuple[int, list[int]]:
    """The bytes at the peak, and those of each weight file."""
    out = run.with_name("out")
    process = subprocess.Popen([*PIPETRAIN, "export", run, out, *settings], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The export of {run} failed.")
    sizes = [file.stat().st_size for file in out.glob("*.safetensors")]
    shutil.rmtree(out)
    return usage.ru_maxrss * 1024, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--shard-gb", type=float, default=0.1)
    args = parser.parse_args()
    most = 0
    with tempfile.TemporaryDirectory() as temporary:
        tiny, large = Path(temporary, "tiny"), Path(temporary, "large")
        train(tiny, 32, 1)
        train(large, args.width, args.layers)
        print(
            "| Export | Weights, MB | Files | Largest file, MB | Libraries, MB | Peak above them, MB |\n"
            + "|---" * 6
            + "|"
        )
        for name, settings in EXPORTS:
            sharded = [*settings, f"export.shard_gb={args.shard_gb}"]
            (idle, _), (peak, sizes) = export(tiny / name, sharded), export(large / name, sharded)
            most = max(most, peak - idle)
            row = " ".join([name, *settings]), sum(sizes) // 10**6, len(sizes), max(sizes) // 10**6
            print("|", " | ".join(map(str, (*row, idle // 10**6, (peak - idle) // 10**6))), "|", flush=True)
    print(f"The highest peak is {most / (args.shard_gb * 1e9):.2f} shards (limit 1).")
    sys.exit(most > args.shard_gb * 1e9)


if __name__ == "__main__":
    main()
