import shutil
from pathlib import Path

import pytest
import yaml

from pipetrain import load_config
from pipetrain.cli import run_record
from pipetrain.cli.run_record import settings_files
from pipetrain.cli.sweep.folders import JobFolders

FIXTURES = Path(__file__).parents[1] / "checkpoint/fixtures"


@pytest.mark.parametrize(
    ("version", "overrides", "keeps"), [(1, "[]", True), (1, "[data.seq_len=256]", False), (2, "[]", False)]
)
def test_only_a_run_of_format_1_keeps_a_length_that_is_left_out(tmp_path, capsys, version, overrides, keeps):
    folder = tmp_path / "0"
    shutil.copytree(FIXTURES / f"format_{version}/checkpoints", folder / "checkpoints")
    before, now = (settings_files(load_config([f"data.seq_len={each}"])) for each in (256, "null"))
    with run_record.recording(folder, before | {"overrides.yaml": overrides}):
        pass

    taken = JobFolders.of(tmp_path, tmp_path / "claims").take(0, folder, run_record.settings_in(now), [])
    with run_record.recording(folder, now):
        pass

    assert taken.name == ("0" if keeps else "0_2")
    assert ("data.seq_len" in capsys.readouterr().err) != keeps


@pytest.mark.parametrize(("overrides", "is_same"), [([], True), (["data.packing=true"], False)])
def test_a_key_that_is_newer_than_a_record_had_its_default(tmp_path, overrides, is_same):
    folder, files = tmp_path / "0", settings_files(load_config([]))
    older = yaml.safe_load(files["config.yaml"])
    del older["objective"], older["data"]["packing"], older["mesh"]["sequence_parallel"]
    shutil.copytree(FIXTURES / "format_1/checkpoints", folder / "checkpoints")
    with run_record.recording(folder, {"config.yaml": yaml.safe_dump(older)}):
        pass

    now = run_record.settings_in(settings_files(load_config(overrides)))
    assert (JobFolders.of(tmp_path, tmp_path / "claims").take(0, folder, now, []) == folder) == is_same
