"""What `auto` gives the families that once went to exllamav2, and the answers that were stored then."""

from types import SimpleNamespace

import pytest
import torch
from support import families, pocket

from cogmill import InputError, Params
from cogmill.batch.cache import AnswerCache
from cogmill.batch.keys import Keys
from cogmill.options import LoadOptions
from cogmill.runtimes import choose
from cogmill.sources.locate import locate_model

CUDA = torch.device("cuda", 0)


def chosen(folder, device=CUDA, **options):
    return choose.choose(locate_model(str(folder), LoadOptions()), LoadOptions(**options), device)


@pytest.mark.parametrize("case", ["gemma2", "multimodal", "phi3", "mixtral", "qwen3moe"])
def test_exllamav2_keeps_a_split_and_what_native_refuses(tmp_path, case):
    families.write_multimodal(tmp_path) if case == "multimodal" else families.write(tmp_path, case)
    assert (chosen(tmp_path), chosen(tmp_path, gpu_split="1,2")) == ("native", "exllamav2")
    pocket.edit_tensors(tmp_path, lambda tensors: tensors | {"model.novelty.weight": torch.ones(1)})
    assert chosen(tmp_path, torch.device("cpu")) == "native"
    assert chosen(tmp_path) == ("native" if case == "multimodal" else "exllamav2")  # which cannot read its RoPE
    pocket.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert chosen(tmp_path) == "native"  # whose refusal names the format


@pytest.mark.parametrize("option", ["cache_bits", "lora_memory"])
def test_other_runtimes_refuse_an_8_bit_cache_and_a_pool(option):
    for model, options in [("gguf", {}), ("gptq-4bit", {"runtime": "exllama"}), ("gptq-4bit", {"gpu_split": "1,2"})]:
        with pytest.raises(InputError, match=f"does not take {option}=8; these do: native"):
            chosen(pocket.POCKET / model, **{option: 8}, **options)


@pytest.mark.parametrize(
    ("case", "length", "options", "contexts_then"),
    [
        ("gemma2", 8192, {}, {8192, 3}),  # with flash-attn, and without
        ("phi4-mini", 131072, {}, {32768}),
        ("mixtral", 512, {"rope_scale": 2}, {1024, 3}),
        ("qwen3moe", 512, {"max_seq_len": 100}, {100}),
        ("qwen3moe", 512, {"runtime": "native"}, set()),
        ("phi3", 512, {"cache_bits": 8}, set()),
    ],
)
def test_answers_stored_under_exllamav2_are_found(tmp_path, case, length, options, contexts_then):
    """The first release stored under the first of the keys for what it had loaded, whose recipe is frozen."""
    families.write(folder := tmp_path / "model", case, max_position_embeddings=length)
    files, cache = locate_model(str(folder), LoadOptions()), AnswerCache(tmp_path / "answers")

    def keys(runtime, context, options):
        loaded = {"files": files, "loras": {}, "runtime": runtime, "device": CUDA, "context_length": context}
        return Keys(SimpleNamespace(options=LoadOptions(**options), **loaded), cache).next("Hi", Params(seed=1))

    now = keys("native", options.get("max_seq_len", length), options)
    then = {name: value for name, value in options.items() if name != "cache_bits"}
    tried = (3, 100, 512, 1024, 2048, 8192, 32768, 131072)
    assert {context for context in tried if keys("exllamav2", context, then)[0] in now} == contexts_then
