import gc
import os

import gin
import pytest
from hypothesis import settings

# Numba reads this as it is imported.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")
# Runs in this process then round as those of the command do.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# Numba and Keras make millions of objects, and the collector would take much of the time.
gc.set_threshold(100_000, 50, 100)

# Seeded, and with no deadline: a first call may have to compile.
settings.register_profile("ponder", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("ponder")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    gin.clear_config()


@pytest.fixture(scope="module")
def running_ray():
    import ray

    from ponder._workers.ray_actors import loopback_only

    with loopback_only():
        ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
        yield
        assert ray.is_initialized(), "Ponder stopped a Ray that it had only joined"
        ray.shutdown()
