"""Train a tiny random model of each transformers family at pp=2, and compare it with plain PyTorch.

    python -m benchmarks.families                     every family that the results file lacks
    python -m benchmarks.families llama whisper       these, again
    python -m benchmarks.families --failed            those that failed or differed, again
    python -m benchmarks.families --report            the share and the table, with no runs

Run it from the checkout. It downloads nothing. Exits with 1 if a family in the results file failed or differed.
"""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.families import catalog, trial
from benchmarks.families.inputs import ROWS
from benchmarks.families.plain import MICROBATCHES, STEPS
from benchmarks.families.results import FAILURES, Outcome, Results, summary, tables
from pipetrain import load_config
from pipetrain.config.schema import Config
from pipetrain.launch import launch
from pipetrain.utils.errors import Interrupted, RefusedError, RunError

_FAMILIES_PER_LAUNCH = 40  # torch's caches grow with each
_HEADING = "## Results\n"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.families", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help="a model type, as in config.json")
    add("--failed", action="store_true", help="repeat the families that failed or differed")
    add("--capture", choices=("auto", "graph", "eager"), default="auto", help="pipeline.capture (auto)")
    add("--plain", action="store_true", help="only build each family and train it in plain PyTorch")
    add("--vary-lengths", action="store_true", help="pad the microbatches' texts to different lengths")
    add("--patience", type=int, default=300, help="launch.timeout, by which a hang becomes a failure (300)")
    add("--results", type=Path, help="appended to (outputs/families-CAPTURE.jsonl)")
    add("--table", type=Path, help="the Markdown file whose Results section to write (beside the results)")
    add("--report", action="store_true", help="run nothing")
    arguments = parser.parse_args(argv)
    for family in set(arguments.families) - set(catalog.model_types()):
        parser.error(f"transformers has no model type {family}")
    if arguments.patience <= 0:
        parser.error("--patience must be above 0")
    arguments.results = (arguments.results or Path(f"outputs/families-{arguments.capture}.jsonl")).absolute()
    return arguments


def job_config(arguments: argparse.Namespace) -> Config:
    """SGD without clipping, because Adam and clipping both hide a wrongly scaled gradient."""
    targets = {"model": "build_model", "data.train": "load_samples", "data.collate": "collate"}
    overrides = ["optim=sgd", *(f"{key}._target_={trial.__name__}.{name}" for key, name in targets.items())]
    overrides += ["+data.collate._partial_=true", "data.shuffle=false", "data.prefetch=false", "train.clip_norm=null"]
    overrides += [f"train.steps={STEPS}", f"train.batch_size={MICROBATCHES * ROWS}", f"train.microbatch_size={ROWS}"]
    overrides += [f"mesh.pp={1 if arguments.plain else 2}", f"pipeline.capture={arguments.capture}"]
    return load_config([*overrides, "launch.device=cpu", f"launch.timeout={arguments.patience}"])


def chosen(arguments: argparse.Namespace, results: Results) -> list[str]:
    outcomes = {family: record["outcome"] for family, record in results.latest().items()}
    if arguments.families or arguments.failed:
        failed = [family for family, outcome in outcomes.items() if arguments.failed and outcome in FAILURES]
        return list(dict.fromkeys([*arguments.families, *failed]))
    families = catalog.model_types()
    random.Random(0).shuffle(families)  # so that an unfinished run is a fair sample
    return [at for at in families if at not in outcomes or (outcomes[at] == Outcome.BUILT and not arguments.plain)]


def run(families: list[str], arguments: argparse.Namespace, results: Results) -> None:
    config = job_config(arguments)
    while families:
        before, some = len(results.records()), families[:_FAMILIES_PER_LAUNCH]
        task = partial(trial.try_families, some, results.path, arguments.vary_lengths)
        with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as scratch:
            try:
                launch(task, config, Path(scratch))
            except (RefusedError, RunError) as error:
                for family in some[len(results.records()) - before :][:1]:
                    results.add(family, Outcome.NOT_BUILT if arguments.plain else Outcome.FAILED, str(error))
        families = families[len(results.records()) - before :]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    results, status = Results(arguments.results), 0
    results.path.parent.mkdir(parents=True, exist_ok=True)
    if not arguments.report:
        try:
            run(chosen(arguments, results), arguments, results)
        except (Interrupted, KeyboardInterrupt):
            print("Stopped. The finished families are kept.")
            status = 130
    records, table = results.latest(), arguments.table or results.path.with_suffix(".md")
    share = summary(records, len(catalog.model_types()))
    kept = table.read_text().partition(_HEADING)[0] if table.exists() else ""
    table.write_text(f"{kept}{_HEADING}\n{share}\n\n{tables(records)}\n")
    print(f"{share}\nThe table is in {table}.")
    return status or int(any(record["outcome"] in FAILURES for record in records.values()))


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(main())
