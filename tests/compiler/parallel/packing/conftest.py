import pytest

from pipetrain.compiler.parallel import packing
from pipetrain.compiler.parallel.packing import counted
from tests import families


@pytest.fixture
def even_for_tiny_models(monkeypatch):
    monkeypatch.setattr(packing, "NARROWEST", 1)
    monkeypatch.setattr(counted, "FEWEST_CLASSES", families.VOCABULARY)
