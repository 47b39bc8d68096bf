import platform
import shutil
import subprocess
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from support import pocket

from bench.synthetic import gptq_matrix
from cogmill.formats import gptq
from cogmill.formats.tensors import Tensors
from cogmill.kernels import c_library, matmul_cpu
from cogmill.kernels.layout import ordered

ROWS = [*range(1, 20), 131, 132, 133, 265]  # each path of the kernel, and both sides of its chunk


@pytest.fixture(scope="module", params=["native", "x86-64-v3", "x86-64"])
def kernel(request):
    """The kernel as this processor gets it, and as lesser ones do."""
    vectors = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not shutil.which("gcc") or (request.param != "native" and not (platform.machine() == "x86_64" and vectors)):
        pytest.skip("needs gcc, and a processor that runs this build")
    if request.param == "x86-64" and int(subprocess.check_output(["gcc", "-dumpversion"]).split(b".")[0]) < 12:
        pytest.skip("needs gcc 12, for float16 with no vector unit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(c_library, "_FLAGS", (*c_library._FLAGS, f"-march={request.param}"))
        return matmul_cpu.kernel.__wrapped__()


@pytest.fixture
def check(kernel, monkeypatch):
    monkeypatch.setattr(matmul_cpu, "kernel", lambda: kernel)

    def run(matrix, dense, held_as, bound):
        prepared, x = matmul_cpu.prepare(matrix), torch.randn(270, dense.shape[1])
        weight, inputs = matmul_cpu.pack([prepared]), ordered(x, getattr(prepared, "order", None))
        assert weight.codes.dtype == held_as
        whole = matmul_cpu.multiply(inputs, weight, None, prompt=True)[0]
        assert pocket.error(whole, x.double() @ dense.double().T) < bound
        for rows in ROWS:
            part = matmul_cpu.multiply(inputs[5 : 5 + rows], weight, None, prompt=False)[0]
            assert torch.equal(part, whole[5 : 5 + rows]), rows

    return run


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 48), (3, 32), (2, 64), (8, 128)])
def test_quantized_products_are_exact_and_treat_rows_alike(check, tmp_path, bits, group):
    save_file({f"m.{k}": v for k, v in gptq_matrix(576, 192, bits, group, torch.randperm(576)).items()}, tmp_path / "m")
    source = gptq.read(Tensors([tmp_path / "m"]), "m", 576, 192, gptq.GptqSettings("gptq"), torch.device("cpu"))
    held_as = torch.int32 if bits <= 4 else torch.float16
    check(source, source.dequantize(), held_as, 3e-4)  # the reference rounds weights to float16


@pytest.mark.parametrize("inputs", [5, 128, 301])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1), (torch.float16, 1e-6), (torch.bfloat16, 1e9)])
def test_plain_products_are_exact_and_treat_rows_alike(check, inputs, dtype, size):
    weight = (torch.randn(192, inputs) * size).to(dtype)
    check(weight, weight, dtype, 1e-6)


def test_with_no_compiler_the_logits_are_the_same(monkeypatch, caplog):
    monkeypatch.setenv("CC", "/no/compiler")
    monkeypatch.setattr(matmul_cpu, "kernel", cache(matmul_cpu.kernel.__wrapped__))
    ids, want = pocket.expected("gptq-4bit")
    with pocket.load("gptq-4bit") as llm:
        assert pocket.error(llm.logits(ids), want) < 1e-3
    assert "needs gcc" in caplog.text


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_library_is_built_once_for_each_text_and_a_fault_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = tmp_path / "answer.c"
    for value in (1, 2):
        source.write_text(f"int answer(void) {{ return {value}; }}")
        built = c_library.built(source).stat()
        assert c_library.load(source).answer() == value
        assert c_library.built(source).stat().st_mtime_ns == built.st_mtime_ns
    source.write_text("#error too old")
    with pytest.raises(OSError, match="too old"):
        c_library.load(source)
