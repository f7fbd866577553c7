import gin
import pytest
from hypothesis import settings

# Seeded, and with no deadline: a first call may have to compile.
settings.register_profile("ponder", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("ponder")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    gin.clear_config()
