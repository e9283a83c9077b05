"""How the time and private memory of preparing text grow with the corpus.

    python benchmarks/corpus.py [--megabytes 50 500] [--tokenizer bytes]

A fresh process tokenises each corpus into an empty cache and loads some steps. Private memory is the peak of its
anonymous resident pages (Linux): the mapped cache is shared between ranks, and the system can drop it at will.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEMORY_LIMIT = 1.2
TIME_LIMIT = 1.2  # times the growth of the corpus


def write_corpus(path: Path, megabytes: float) -> None:
    from pydoc_data.topics import topics

    lines, draw = "".join(topics.values()).splitlines(keepends=True), random.Random(0)
    with path.open("wb") as stream:
        left = int(megabytes * 1e6)
        while left > 0:
            left -= stream.write("".join(draw.choices(lines, k=1000)).encode())


def prepare(path: str, tokenizer: str, steps: int) -> None:
    from pipetrain.config.schema import Config, DataConfig
    from pipetrain.data import SourceContext, load_data
    from pipetrain.data.loader import Loader
    from pipetrain.data.tokenizers.choice import known_tokenizer

    config = Config(data=DataConfig(path=path, tokenizer=tokenizer))
    known_tokenizer(config.data, config.model)  # keeps the imports, which would flatter the ratio, out of the time
    start = time.perf_counter()
    data = load_data(SourceContext(config.data))
    for _ in itertools.islice(Loader(data, config.data, config.train), steps):
        pass
    print(json.dumps({"seconds": time.perf_counter() - start, "samples": len(data.train)}))


def private_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("RssAnon:")), 0.0)


def measure(megabytes: float, tokenizer: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.txt")
        write_corpus(path, megabytes)
        command = [sys.executable, __file__, "--prepare", str(path), "--tokenizer", tokenizer, "--steps", str(steps)]
        environment = {**os.environ, "PIPETRAIN_CACHE": str(Path(folder, "cache"))}
        peak = 0.0
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                peak = max(peak, private_megabytes(process.pid))
                time.sleep(0.01)
            output = process.communicate()[0]
        if process.returncode:
            sys.exit(f"Preparing {megabytes:g} MB failed.")
        return {**json.loads(output), "private": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs=2, default=[50, 500])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--prepare", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prepare:
        prepare(args.prepare, args.tokenizer, args.steps)
        return

    small, large = results = [measure(megabytes, args.tokenizer, args.steps) for megabytes in args.megabytes]
    for megabytes, result in zip(args.megabytes, results):
        print(f"{megabytes:g} MB: {result['samples']:,} samples, {result['seconds']:.2f} s, {result['private']:.0f} MB")
    memory, seconds = large["private"] / small["private"], large["seconds"] / small["seconds"]
    time_limit = TIME_LIMIT * args.megabytes[1] / args.megabytes[0]
    print(f"private memory x{memory:.2f} (limit {MEMORY_LIMIT}), time x{seconds:.1f} (limit {time_limit:g})")
    sys.exit(memory >= MEMORY_LIMIT or seconds > time_limit)


if __name__ == "__main__":
    main()
