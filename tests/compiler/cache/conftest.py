import pytest


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Turns the plan cache on, in a new folder. Gives a function that lists its entries."""
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PIPETRAIN_PLAN_CACHE", raising=False)
    return lambda: sorted((tmp_path / "cache").glob("user-*/plans/*"))
