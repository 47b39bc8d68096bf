import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.pocket import FIXTURES, POCKET, gptq_layer

from bench.synthetic import pack_rows
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.quantized import unpack
from cogmill.formats.quantizers import gptq


@pytest.mark.parametrize("folder", sorted((FIXTURES / "gptq-layers").iterdir()), ids=lambda folder: folder.name)
def test_gptq_layers_dequantize_as_gptqmodel_does(tmp_path, folder, device):
    tensors, settings = gptq_layer(folder.name, tmp_path)
    want = tensors.read("m.expected_weight")
    matrix = gptq.read(tensors, "m", want.shape[1], want.shape[0], settings, torch.device(device))
    assert torch.equal(matrix.dequantize().cpu(), want)


@pytest.mark.parametrize("model", ["exl2-2.8bpw", "exl2-6.5bpw"])
def test_exl2_dequantizes_as_exllamav2_does(model, device):
    module = "model.layers.0.self_attn.k_proj"
    matrix = open_checkpoint(POCKET / model, [POCKET / model / "output.safetensors"]).matrix(
        module, torch.device(device)
    )
    assert torch.equal(
        matrix.dequantize().cpu(), load_file(POCKET / f"expected/{model}.safetensors")[f"{module}.weight"]
    )


@given(bits=st.sampled_from([2, 3, 4, 5, 6, 8]), count=st.integers(1, 100), seed=st.integers(0, 99))
def test_unpack_reads_any_bit_stream(bits, count, seed):
    values = torch.randint(2**bits, (3, count), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(unpack(pack_rows(values, bits).T, bits)[:count].T.long(), values)
