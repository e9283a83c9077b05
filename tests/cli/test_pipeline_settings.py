"""Settings that only the registries of schedules and passes can judge are refused before any rank starts."""

import pytest

from pipetrain.cli import commands
from pipetrain.cli.main import main


@pytest.mark.parametrize("command", [[], ["check"], ["plan"], ["simulate"]])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("pipeline.schedule=zbv", "Did you mean 'zb_v'"),
        ("pipeline.disabled_passes=[atention]", "Did you mean 'attention'"),
        ("pipeline.disabled_passes=[simplify]", "there is no pass 'simplify'"),
        ("pipeline.chunks=2", "interleaved"),
        ("mesh.pp=2 pipeline.split=[a,b]", "Name 1 module"),
        ("mesh.pp=2 pipeline.schedule=interleaved pipeline.chunks=100000", "over the limit"),
    ],
)
def test_a_slip_is_refused_before_launch(tmp_path, monkeypatch, capsys, command, overrides, message):
    monkeypatch.setattr(commands, "launch", lambda *_, **__: pytest.fail("ranks were started"))
    assert main([*command, *overrides.split(), f"hydra.run.dir={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
