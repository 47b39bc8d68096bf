import pytest
import torch
from safetensors.torch import save_file
from support import pocket

from bench.synthetic import gptq_matrix
from cogmill.formats import gptq
from cogmill.formats.tensors import Tensors
from cogmill.kernels import int4, matmul_cpu
from cogmill.kernels.layout import ordered


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 48), (3, 32), (2, 64), (8, 128)])
def test_cpu_products_are_exact_and_treat_rows_alike(tmp_path, bits, group):
    save_file({f"m.{k}": v for k, v in gptq_matrix(576, 192, bits, group, torch.randperm(576)).items()}, tmp_path / "m")
    source = gptq.read(Tensors([tmp_path / "m"]), "m", 576, 192, gptq.GptqSettings("gptq"), torch.device("cpu"))
    prepared, x = matmul_cpu.prepare(source), torch.randn(70, 576)
    weight, inputs = matmul_cpu.pack([prepared]), ordered(x, getattr(prepared, "order", None))
    assert isinstance(weight, int4.Int4) == (bits <= 4 and int4.kernel() is not None)
    whole = matmul_cpu.multiply(inputs, weight, None, prompt=True)[0]
    assert pocket.error(whole, x @ source.dequantize().float().T) < 3e-4  # the reference rounds weights to float16
    for rows in (1, 2, 3, 4, 9):
        assert torch.equal(
            matmul_cpu.multiply(inputs[5 : 5 + rows], weight, None, prompt=False)[0], whole[5 : 5 + rows]
        )


def test_with_no_compiler_and_no_fbgemm_the_logits_are_the_same(monkeypatch, caplog):
    monkeypatch.setenv("CC", "/no/compiler")
    monkeypatch.setattr(int4, "kernel", int4.kernel.__wrapped__)
    monkeypatch.setattr(matmul_cpu, "_has_fbgemm", lambda: False)
    ids, want = pocket.expected("gptq-4bit")
    with pocket.load("gptq-4bit") as llm:
        assert pocket.error(llm.logits(ids), want) < 1e-3
    assert "needs gcc" in caplog.text


def test_a_second_start_compiles_nothing(tmp_path, monkeypatch):
    if int4.kernel() is None:
        pytest.skip("needs gcc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    built = int4._built("gcc").stat()
    assert int4._built("gcc").stat().st_mtime_ns == built.st_mtime_ns
