"""A library that nvcc built for some cards is refused on the others."""

import shutil
import subprocess
import sysconfig

import pytest
import torch
from support.pocket import POCKET

from cogmill import ModelError
from cogmill.options import LoadOptions
from cogmill.runtimes.outside import cuda_build, extensions
from cogmill.runtimes.outside.exllama_common import has_flash_attn

CARD = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("build")
    (folder / "kernel.cu").write_text("__global__ void fill(float *x) { *x = 1; }")
    built = folder / f"exllamav2_ext{sysconfig.get_config_var('EXT_SUFFIX')}"
    targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"]
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", *targets, folder / "kernel.cu", "-o", built], check=True)
    return built


def pretend(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)


@pytest.mark.parametrize(("capability", "runs"), [((7, 5), False), ((8, 0), True), ((8, 9), True), ((12, 0), True)])
def test_which_cards_a_build_serves(library, monkeypatch, capability, runs):
    pretend(monkeypatch, "card", capability)
    assert (cuda_build.obstacle(library, "it", CARD) is None) == runs
    assert cuda_build.obstacle(POCKET / "answers.json", "it", CARD) is None


@pytest.mark.parametrize(("capability", "used"), [((7, 5), False), ((8, 6), True)])
def test_the_exllamas_do_without_a_flash_attn_that_is_for_other_cards(library, monkeypatch, tmp_path, capability, used):
    pretend(monkeypatch, "card", capability)
    shutil.copy(library, tmp_path / "flash_attn_2_cuda.so")
    monkeypatch.syspath_prepend(tmp_path)
    assert has_flash_attn([CARD]) == used


def test_a_t4_is_told_by_name(library, monkeypatch, tmp_path):
    pretend(monkeypatch, "Tesla T4", (7, 5))
    monkeypatch.syspath_prepend(library.parent)
    with pytest.raises(ModelError, match="exllamav2 is for sm_80, sm_90, and the Tesla T4 is sm_75"):
        extensions.provide("exllamav2", [CARD])

    pytest.importorskip("llama_cpp")
    from cogmill.runtimes.outside import llamacpp

    shutil.copy(library, tmp_path / "libggml-cuda.so")
    monkeypatch.setattr(llamacpp.lib.llama_cpp, "_base_path", tmp_path)
    monkeypatch.setattr(llamacpp.lib, "llama_supports_gpu_offload", lambda: True)
    with pytest.raises(ModelError, match=r"llama.cpp is for sm_80, sm_90, and the Tesla T4.*gpu_layers=0"):
        llamacpp._gpu_layers(LoadOptions(), CARD)
    assert llamacpp._gpu_layers(LoadOptions(gpu_layers=0), CARD) == 0
