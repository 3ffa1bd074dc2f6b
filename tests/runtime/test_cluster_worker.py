"""The model cache and thread count of a dask worker."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jvs.runtime.batch import cluster
from jvs.runtime.batch.runner import ModelConfig
from jvs.runtime.errors import UnavailableError
from jvs.runtime.settings import Options
from tests.helpers import STORED_MODEL

distributed = pytest.importorskip("distributed")
CONFIG = ModelConfig(STORED_MODEL, "openvino", ("cpu",), "auto", None, 2**31, None, False)


@pytest.fixture
def worker(monkeypatch):
    worker = SimpleNamespace(nanny="tcp://127.0.0.1:1")
    monkeypatch.setattr(distributed, "get_worker", lambda: worker)
    return worker


def test_worker_threads_ignore_nanny_default_but_respect_user_limits(worker, monkeypatch):
    monkeypatch.setattr("jvs.runtime.settings.count_usable_cores", lambda: 8)

    def get_threads(omp, slurm="", requested=None):
        monkeypatch.setenv("OMP_NUM_THREADS", omp)
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
        runner = cluster._WorkerModelCache().get_runner("batch", replace(CONFIG, threads=requested), Options())
        return runner._models[0].backend.config["INFERENCE_NUM_THREADS"]

    default = str(distributed.nanny.dask.config.get("distributed.nanny.pre-spawn-environ.OMP_NUM_THREADS"))
    assert [get_threads(default), get_threads(default, "4"), get_threads("3"), get_threads(default, requested=1)] == [
        8,
        4,
        3,
        1,
    ]
    worker.nanny = None
    assert get_threads("1") == 1


def test_model_cache_survives_new_options_and_is_freed_before_reload(worker, monkeypatch):
    cache = cluster._WorkerModelCache()
    backend = weakref.ref(cache.get_runner("first", CONFIG, Options())._models[0].backend)
    assert cache.get_runner("second", CONFIG, Options(strength=0.5))._models[0].backend is backend()
    monkeypatch.setattr(cluster, "LocalRunner", lambda *_: backend() is None)
    assert cache.get_runner("third", replace(CONFIG, precision="fp32"), Options()) is True


def test_unavailable_backend_is_loaded_once_per_batch(worker, monkeypatch):
    cache, attempts = cluster._WorkerModelCache(), []

    def raise_unavailable(*_):
        attempts.append(1)
        raise UnavailableError("cannot use it")

    monkeypatch.setattr(cluster, "LocalRunner", raise_unavailable)
    for batch_id in ("first", "first", "first", "second"):
        with pytest.raises(UnavailableError, match="cannot use it"):
            cache.get_runner(batch_id, CONFIG, Options())
    assert len(attempts) == 2
