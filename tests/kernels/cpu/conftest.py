import shutil
import subprocess

import pytest
import torch

from cogmill.kernels.cpu import library


@pytest.fixture(scope="session", params=["native", "x86-64-v3", "x86-64"])
def build(request):
    """The library as this processor gets it, and as lesser ones do."""
    lesser = {"AVX512": ["x86-64-v3", "x86-64"], "AVX2": ["x86-64"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    if not shutil.which("gcc") or request.param not in ["native", *lesser]:
        pytest.skip("needs gcc, and a processor that has more than this build uses")
    if request.param == "native":
        return library.library()
    if request.param == "x86-64" and int(subprocess.check_output(["gcc", "-dumpversion"]).split(b".")[0]) < 12:
        pytest.skip("needs gcc 12, for float16 with no vector unit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_FLAGS", (*library._FLAGS, f"-march={request.param}"))
        return library.library.__wrapped__()


@pytest.fixture
def kernels(build, monkeypatch):
    """That build, on an odd number of threads."""
    monkeypatch.setattr(library, "library", lambda: build)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)
