import gc
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

# The test models are too small to gain from threads.
torch.set_num_threads(1)
# Each pass of a model makes thousands of short-lived objects, and by default a collection follows every 700.
gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes over a million lasting objects. Unless they are frozen, each full collection visits them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # At exit, Triton would report its frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def calibrations_apart_from_the_users(tmp_path_factory):
    """The workers of one run share them, so that each model is calibrated once."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "assets"))
        yield


@pytest.fixture
def no_self_test(monkeypatch):
    """Each new pretend card would try its backend again, for half a second. The 16-bit tests keep the self-test."""
    monkeypatch.setattr("infllm_plus.ops.self_test.SelfTest.run", lambda test, backend: None)


@pytest.fixture
def no_backend_remembered():
    """For a test that pretends to be on another machine."""
    from infllm_plus.ops import choosing  # Imported late, since it may import Triton.

    def forget():
        choosing.choose_backend.cache_clear()
        choosing.try_backend.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("INFLLM_PLUS_TEST_DATA")
    if not folder:
        pytest.skip("set INFLLM_PLUS_TEST_DATA to a folder of benchmark rows and books to run this test")
    return Path(folder)
