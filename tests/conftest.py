import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.support")

_CACHE = tempfile.TemporaryDirectory(prefix="pipetrain-tests-")
os.environ.setdefault("PIPETRAIN_CACHE", _CACHE.name)
