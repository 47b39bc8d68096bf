"""Adapters on a mixture's experts and routers, against PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import families, oracle, pocket

from cogmill import LLM, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STACKED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "the usual seven": ("qwen3moe", {"target_modules": oracle.PROJECTIONS}),
    "mixtral": ("mixtral", STACKED),
    "a router, and patterns": (
        "qwen2moe",
        {
            "target_modules": ["k_proj"],
            "target_parameters": ["experts.down_proj", "experts.gate_up_proj", "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 7},
            "alpha_pattern": {"experts.gate_up_proj": 3},
        },
    ),
    "interleaved and biased": ("gptoss", STACKED),
    "beside the MLP": ("gemma4, experts, head size 512", STACKED),
}


def assert_close(errors, device):
    """At most one token may have met a router's near-tie."""
    assert (errors > (1e-3 if device == "cpu" else 0.01)).sum() <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_matches_peft_and_is_chosen_for_each_request(tmp_path, device, kind):
    case, settings = KINDS[kind]
    base, ids = families.write(tmp_path / "base", case), oracle.random_ids(30)
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora", **settings)
    assert any(".experts." in name for name in load_file(tmp_path / "lora/adapter_model.safetensors"))
    families.adapted(tmp_path / "base", tmp_path / "other")
    with LLM(tmp_path / "base", loras={"other": tmp_path / "other"}, device=device, speculation="off") as llm:
        llm.add_lora("it", tmp_path / "lora")
        assert_close(families.row_errors(llm, adapted, ids, "it"), device)
        assert_close(families.row_errors(llm, base, ids), device)
        sampled, names = {"seed": 1, "min_new_tokens": 6, "max_new_tokens": 6, "logprobs": 1}, ("it", None, "other")
        with pocket.paused(llm):
            together = [llm.stream(ids, lora=name, **sampled) for name in names]
        assert [stream.result() for stream in together] == [llm.generate(ids, lora=name, **sampled) for name in names]


def test_a_pair_for_each_expert_as_transformers_4_had_them(tmp_path):
    """The oracle is the model with the updates merged. One expert has none, and another only one."""
    families.write(base := tmp_path / "base", "mixtral")
    families.adapted(base, lora := tmp_path / "lora", target_modules=["q_proj"], lora_alpha=8)
    weights, pairs = load_file(base / "model.safetensors"), {}
    for name, weight in weights.items():
        if ".experts.0." in name or ".experts.2.w3" in name:
            a, b = torch.randn(4, weight.shape[1]) / 10, torch.randn(len(weight), 4) / 10
            module = f"base_model.model.{name.removesuffix('.weight')}"
            pairs |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weights[name] = weight + 2 * b @ a
    save_file(pairs, lora / "adapter_model.safetensors")
    with LLM(base, loras={"it": lora}, device="cpu", speculation="off") as llm:
        pocket.edit_tensors(merged := shutil.copytree(base, tmp_path / "merged"), lambda _: weights)
        assert_close(families.row_errors(llm, families.load(merged), oracle.random_ids(30), "it"), "cpu")


def test_stacked_tensors_that_fit_no_parameter_are_refused(tmp_path):
    families.write(tmp_path / "base", "mixtral")
    families.write(tmp_path / "wider", "mixtral", intermediate_size=208)
    families.adapted(tmp_path / "wider", tmp_path / "lora", **STACKED)
    with pytest.raises(ModelError, match="fit no parameter of this layer's experts"):
        LLM(tmp_path / "base", loras={"it": tmp_path / "lora"}, device="cpu")
