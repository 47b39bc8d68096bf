"""What `auto` chooses, and what each runtime refuses."""

import shutil

import pytest
import torch
from support import families, pocket

from cogmill import InputError
from cogmill.options import LoadOptions
from cogmill.runtimes import choose
from cogmill.sources.locate import locate_model

CUDA = torch.device("cuda", 0)


def chosen(folder, device=CUDA, **options):
    return choose.choose(locate_model(str(folder), LoadOptions()), LoadOptions(**options), device)


@pytest.mark.parametrize("case", ["llama", "gemma2", "multimodal", "phi3", "mixtral", "qwen3moe"])
def test_exllamav2_takes_only_what_native_refuses(tmp_path, case):
    if case == "llama":
        shutil.copytree(pocket.POCKET / "fp16", tmp_path, dirs_exist_ok=True)
    elif case == "multimodal":
        families.write_multimodal(tmp_path)
    else:
        families.write(tmp_path, case)
    assert (chosen(tmp_path), chosen(tmp_path, gpu_split="1,2")) == ("native", "native")
    pocket.edit_tensors(tmp_path, lambda tensors: tensors | {"model.novelty.weight": torch.ones(1)})
    assert chosen(tmp_path, torch.device("cpu")) == "native"
    assert chosen(tmp_path) == ("native" if case == "multimodal" else "exllamav2")  # which cannot read its RoPE
    pocket.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "hqq"})
    assert chosen(tmp_path) == "native"  # whose refusal names the format


@pytest.mark.parametrize("option", ["cache_bits", "lora_memory"])
def test_other_runtimes_refuse_an_8_bit_cache_and_a_pool(option):
    for model, options in [
        ("gguf", {"runtime": "llamacpp"}),
        ("gptq-4bit", {"runtime": "exllama"}),
        ("gptq-4bit", {"runtime": "exllamav2"}),
    ]:
        with pytest.raises(InputError, match=f"does not take {option}=8; these do: native"):
            chosen(pocket.POCKET / model, **{option: 8}, **options)
