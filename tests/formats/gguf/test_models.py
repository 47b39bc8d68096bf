"""GGUF files that llama.cpp's own tools wrote, against transformers and PEFT on their dequantized weights."""

import random

import gguf
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import oracle, pocket
from support.gguf_files import quantize, rewritten
from support.pocket import POCKET
from support.small_models import CONVERTED, CONVERTED_IDS

from bench.cases import storages
from cogmill import LLM, EngineError, ModelError
from cogmill.formats.gguf.families import FAMILIES
from cogmill.formats.gguf.header import read_header
from cogmill.options import LoadOptions
from cogmill.runtimes import choose
from cogmill.sources.locate import locate_model

MODEL, IDS = POCKET / "gguf/pocket-Q4_K_M.gguf", pocket.expected("fp16")[0][:24]
ALONE = {"runtime": "native", "max_batch": 1, "speculation": "off"}
# The recipes that give each type when they are pure.
RECIPES = {name: name for name in ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q6_K")}
RECIPES |= {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_XS"}


def logits(path):
    with LLM(path, device="cpu", **ALONE) as llm:
        return llm.logits(IDS)


@pytest.mark.parametrize("name", sorted(folder.name for folder in CONVERTED.iterdir()))
def test_each_architecture_with_a_peft_adapter_and_its_conversion(name, device):
    folder, want = CONVERTED / name, load_file(CONVERTED / name / "logits.safetensors")
    loras = {path.name: path for path in folder.glob("lora*")}
    with LLM(folder / "model.gguf", loras=loras, device=device, **ALONE) as llm:
        for lora in (None, *loras):
            got = llm.logits(CONVERTED_IDS, lora)[:, :64]
            assert pocket.error(got, want["lora" if lora else "base"].float()) < 0.005
    assert pocket.error(want["lora"].float(), want["base"].float()) > 0.03


def test_the_fixtures_cover_every_architecture():
    written = {read_header(folder / "model.gguf").architecture for folder in CONVERTED.iterdir()}
    assert written == {name for name in FAMILIES if "vl" not in name}  # those differ only in their names


def dequantized(path):
    """The pocket model with the file's weights, as the gguf package reads them."""
    model, stored = oracle.load(POCKET / "fp16"), {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names, config = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), model.config
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        weight = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.view(-1, config.head_dim // 2, 2, config.hidden_size).transpose(1, 2)
        parameter.data = weight.reshape(parameter.shape)
    return model


@pytest.mark.parametrize("stored", [*RECIPES, "MXFP4"])
def test_each_type_with_and_without_an_adapter_that_comes_later(tmp_path, device, stored):
    def to_mxfp4(tensors):
        for name, (data, kind) in tensors.items():
            if data.ndim == 2:
                values = gguf.quants.dequantize(data, kind)
                tensors[name] = gguf.quants.quantize(values, wanted), wanted

    path, wanted = tmp_path / "model.gguf", gguf.GGMLQuantizationType[stored]
    if stored == "MXFP4":  # which llama.cpp gives to experts alone
        rewritten(MODEL, path, tensors=to_mxfp4)
    else:
        quantize(MODEL, path, RECIPES[stored], pure=True)
    assert {tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors if "attn_q" in tensor.name} == {wanted}
    model = dequantized(path)
    with LLM(path, device=device, **ALONE) as llm:
        assert pocket.error(llm.logits(IDS), oracle.logits(model, IDS)) < 0.005
        llm.add_lora("it", POCKET / "lora-pirate")
        adapted = peft.PeftModel.from_pretrained(model, POCKET / "lora-pirate")
        assert pocket.error(llm.logits(IDS, "it"), oracle.logits(adapted, IDS)) < 0.005
        held = sum(dict(storages(llm._runtime.runner.forward.stages[0].stage)).values())
    assert held < 1.15 * path.stat().st_size


def test_a_split_file(tmp_path):
    rewritten(MODEL, tmp_path / "pocket.gguf", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    assert torch.equal(logits(tmp_path), logits(MODEL)) and torch.equal(logits(second), logits(MODEL))
    second.unlink()
    with pytest.raises(ModelError, match="00002-of-00003"):
        logits(first)


def lattice(tensors):
    data, _ = tensors["blk.0.attn_q.weight"]
    tensors["blk.0.attn_q.weight"] = data[:, :110].copy(), gguf.GGMLQuantizationType.IQ3_S


UNKNOWN = {
    "has the type IQ3_S": {"tensors": lattice},
    "the setting 'llama.logit_scale' is not supported": {"settings": {"llama.logit_scale": 0.5}},
    "the architecture 'mamba' is not supported": {"settings": {"general.architecture": "mamba"}},
    r"tokenizer.ggml.pre='novel'": {"settings": {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}},
    "blk.0.novel.weight has no place": {
        "tensors": lambda tensors: tensors.update({"blk.0.novel.weight": tensors["output_norm.weight"]})
    },
}


@pytest.mark.parametrize("message", UNKNOWN)
def test_what_would_be_misread_is_refused_by_name_or_left_to_llamacpp(tmp_path, message):
    path = rewritten(MODEL, tmp_path / "model.gguf", **UNKNOWN[message])
    with pytest.raises(ModelError, match=message):
        logits(path)
    assert choose.choose(locate_model(str(path), LoadOptions()), LoadOptions(), torch.device("cpu")) == "llamacpp"


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "gpt-oss"])
def test_a_damaged_header_is_refused_or_still_describes_a_model(tmp_path, name):
    """The vocabulary is most of a header, so the damage goes to the settings before it and the tensors after it."""
    source, path, rng = CONVERTED / name / "model.gguf", tmp_path / "model.gguf", random.Random(name)
    reader, original, refused = gguf.GGUFReader(source), source.read_bytes(), 0
    settings = range(
        reader.fields[f"{read_header(source).architecture}.block_count"].offset,
        reader.fields["tokenizer.ggml.model"].offset,
    )
    tensors = range(reader.tensors[0].field.offset, reader.data_offset)
    for _ in range(60):
        data = bytearray(original[: rng.choice([*[None] * 9, rng.randrange(reader.data_offset, len(original))])])
        data[rng.choice(rng.choice([settings, tensors]))] = rng.choice([0, 1, 3, 64, 255])
        path.write_bytes(data)
        try:
            assert logits(path).shape == (len(IDS), 640)
        except ModelError as error:
            assert str(path) in str(error)
            refused += 1
        except EngineError as error:  # a tensor's offset now points at other bytes, which no header can show
            assert "NaN or infinity" in str(error)
    assert refused > 30
