import os
import signal

import pytest
import torch
from hypothesis import settings

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
    from support import interpreter

    interpreter.speed_up()
for name in [name for name in os.environ if name.startswith("COGMILL_") or name == "COG_WEIGHTS"]:
    del os.environ[name]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # Each worker keeps to cores of its own. The engine's threads spin while they wait, and would slow the others'.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(worker[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores)
    torch.set_num_threads(len(os.sched_getaffinity(0)))

QUICK = tuple(f"tests/{name}" for name in ("batch", "engine", "formats", "model", "grammar", "text", "test_released"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A model takes most of a card's free memory, so there the tests run in turn."""
    return 0 if CUDA else min(4, len(os.sched_getaffinity(0)))


def pytest_itemcollected(item):
    if item.nodeid.startswith(QUICK) and not item.get_closest_marker("slow"):
        item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not CUDA:
        pytest.skip("needs a CUDA card")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def llm():
    """The act-order GPTQ pocket model with both adapters, on the CPU. Tests that share it leave it idle."""
    from support import pocket

    with pocket.load("gptq-4bit") as loaded:
        yield loaded
