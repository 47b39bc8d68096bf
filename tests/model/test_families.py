"""The families beyond Llama's, against transformers and PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import families, oracle, pocket
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bench.families import LONGROPE
from bench.synthetic import gptq_matrix
from cogmill import LLM, InputError, ModelError
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.quantized import dense

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CPU = torch.device("cpu")


def bound(device):
    return 1e-3 if device == "cpu" else 0.01


def logits(folder, ids, lora=None):
    with LLM(folder, device="cpu", loras={"it": lora} if lora else {}, speculation="off") as llm:
        return llm.logits(ids, lora and "it")


@pytest.mark.parametrize("case", families.CASES)
def test_prompts_and_steps_match_transformers_and_peft(tmp_path, device, case):
    base, ids = families.write(tmp_path / "base", case), oracle.random_ids(70)
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora")
    assert pocket.error(oracle.logits(adapted, ids), oracle.logits(base, ids)) > 0.03
    with LLM(tmp_path / "base", loras={"it": tmp_path / "lora"}, device=device, speculation="off") as llm:
        assert "plain PyTorch" not in llm._runtime.description or not shutil.which("gcc")
        assert max(families.errors(llm, base, ids)) < bound(device)
        assert max(families.errors(llm, adapted, ids, "it")) < bound(device)


@pytest.mark.parametrize(
    ("case", "bits"),
    [("gemma2", 16), ("gemma4", 8), ("phi4-mini", 8), ("gptoss", 16), ("qwen3moe", 8)],
)
def test_a_seed_replays_in_a_batch_from_the_cache_and_with_drafts(tmp_path, device, case, bits):
    families.write(tmp_path / "base", case)
    families.adapted(tmp_path / "base", tmp_path / "lora")
    ids = oracle.random_ids(140)
    requests = [(ids, None), (ids[:131], "it"), (ids[:5], None), (ids[:90], None)]
    options = {"loras": {"it": tmp_path / "lora"}, "device": device, "cache_bits": bits}
    settings = {"seed": 3, "temperature": 1, "min_new_tokens": 12, "max_new_tokens": 12, "logprobs": 2}
    with LLM(tmp_path / "base", **options, speculation="off") as llm:
        alone = [llm.generate(prompt, lora=lora, **settings) for prompt, lora in requests]
    assert alone[0].cached_tokens == 0 < alone[3].cached_tokens
    with LLM(tmp_path / "base", **options, speculation=3, draft_model=tmp_path / "base") as llm:
        for cached in (False, True):
            streams = [llm.stream(prompt, lora=lora, **settings) for prompt, lora in reversed(requests)]
            together = [stream.result() for stream in reversed(streams)]
            assert together == alone and together[0].steps < 12 and (together[0].cached_tokens == 128) == cached


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("phi3", {"use_dora": True, "rank_pattern": {"qkv_proj": 7}, "alpha_pattern": {"gate_up_proj": 3}}),
        ("phi3", {"lora_bias": True}),
        ("gemma2", {"modules_to_save": ["post_feedforward_layernorm", "input_layernorm"]}),
        ("gemma3", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("gemma2, head size 256, no caps", {"target_modules": ["lm_head"], "use_dora": True}),
    ],
)
def test_other_kinds_of_adapter(tmp_path, device, case, settings):
    """In float16, since an adapted embedding is rounded to the type of the base's."""
    base, ids = families.write(tmp_path / "base", case, torch.float16), oracle.random_ids(20)
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora", **settings)
    with LLM(tmp_path / "base", loras={"it": tmp_path / "lora"}, device=device, speculation="off") as llm:
        assert max(families.errors(llm, adapted, ids, "it") + families.errors(llm, base, ids)) < bound(device)


@pytest.mark.parametrize("case", families.MULTIMODAL)
def test_the_text_part_of_a_multimodal_folder(tmp_path, case):
    base, ids = families.write_multimodal(tmp_path / "base", case), oracle.random_ids(20)
    pattern = r".*language_model.*\.(q_proj|o_proj|in_proj_z)"
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora", target_modules=pattern)
    with LLM(tmp_path / "base", loras={"it": tmp_path / "lora"}, device="cpu", speculation="off") as llm:
        assert max(families.errors(llm, base, ids) + families.errors(llm, adapted, ids, "it")) < bound("cpu")
        with pytest.raises(InputError, match="image_url"):
            llm.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


def test_a_multimodal_adapter_and_the_newer_names_of_tensors(tmp_path):
    base, ids = families.write_multimodal(tmp_path / "base"), oracle.random_ids(20)
    patterns = {"alpha_pattern": {"model.language_model.layers.0.self_attn.v_proj": 40}}
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora", target_modules=["v_proj", "up_proj"], **patterns)
    assert any("vision_tower" in name and "lora" in name for name in adapted.state_dict())
    assert pocket.error(logits(tmp_path / "base", ids, tmp_path / "lora"), oracle.logits(adapted, ids)) < 1e-3
    want = logits(tmp_path / "base", ids)
    assert pocket.error(want, oracle.logits(base, ids)) < 1e-3

    save_file(
        {k: v.bfloat16() for k, v in base.state_dict().items()}, tmp_path / "base/model.safetensors"
    )  # newer names
    assert torch.equal(logits(tmp_path / "base", ids), want)


@pytest.mark.parametrize(
    ("case", "drop", "keys"),
    [
        (
            "gemma3",
            ["layer_types", "rope_parameters"],
            {"sliding_window_pattern": 2, "rope_local_base_freq": 1e3, "rope_scaling": {"type": "linear", "factor": 8}},
        ),
        ("gemma2", ["layer_types", "hidden_activation", "tie_word_embeddings"], {"hidden_act": "gelu"}),
        (
            "phi4-mini",
            ["rope_parameters"],
            {
                "partial_rotary_factor": 0.75,
                "rope_scaling": {"type": "su"} | {k: LONGROPE[k] for k in ("short_factor", "long_factor")},
            },
        ),
        ("qwen2moe", ["layer_types"], {}),
        ("qwen3moe", ["num_local_experts"], {"num_experts": 5}),
        ("qwen35", ["layer_types"], {"full_attention_interval": 2}),
        (
            "gemma4, experts, head size 512",
            ["per_layer_config"],
            {"global_head_dim": 512, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_configs_as_they_are_published(tmp_path, case, drop, keys):
    model, ids = families.write(tmp_path, case), oracle.random_ids(30)
    pocket.edit_json(tmp_path / "config.json", drop=drop, **keys)
    assert pocket.error(logits(tmp_path, ids), oracle.logits(model, ids)) < 1e-3


@pytest.mark.parametrize("case", ["gemma2", "phi3", "mixtral", "qwen2moe", "qwen35", "qwen3next", "gemma4"])
def test_gptq_with_act_order(tmp_path, device, case):
    """Every matrix but the head, routers included. transformers is given them dequantized."""
    families.write(folder := tmp_path / "gptq", case, intermediate_size=224)
    families.write(plain := tmp_path / "plain", case, intermediate_size=224)
    modules = open_checkpoint(folder, [folder / "model.safetensors"]).outlines
    modules = {name: one for name, one in modules.items() if name != "lm_head" and one.outputs % 8 == 0}

    def quantize(tensors):
        for module, one in modules.items():
            del tensors[f"{module}.weight"]
            parts = gptq_matrix(one.inputs, one.outputs, 4, 32, torch.randperm(one.inputs))
            # So that float16 holds each weight exactly. Rounding them may swap two experts that nearly tie.
            parts["scales"] = parts["scales"].to(torch.float8_e5m2).half()
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in parts.items()}

    pocket.edit_tensors(folder, quantize)
    checkpoint = open_checkpoint(folder, [folder / "model.safetensors"])
    weights = {f"{module}.weight": dense(checkpoint.matrix(module, CPU)) for module in modules}
    pocket.edit_tensors(
        plain, lambda tensors: {k: weights[k] if k in weights else checkpoint.tensors.read(k) for k in tensors}
    )
    adapted, ids = families.adapted(plain, tmp_path / "lora"), oracle.random_ids(20)
    with LLM(folder, loras={"it": tmp_path / "lora"}, device=device, speculation="off") as llm:
        errors = families.errors(llm, families.load(plain), ids) + families.errors(llm, adapted, ids, "it")
    assert max(errors) < bound(device)


def test_phi_as_exl2_splits_it(tmp_path):
    """The pocket model is a Phi too, once its matrices are taken for the parts of fused ones."""
    folder = pocket.copy("exl2-2.8bpw", tmp_path)
    pocket.edit_json(folder / "config.json", architectures=["Phi3ForCausalLM"])
    ids, want = pocket.expected("exl2-2.8bpw", "lora-pirate")
    assert pocket.error(logits(folder, ids, pocket.LORAS["lora-pirate"]), want) < 0.01


def test_a_mixture_of_exl2_experts(tmp_path):
    """Each expert is the pocket model's MLP, so any routing gives the pocket model's logits."""

    def copy_mlps(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensor = tensors.pop(name)
            tensors |= {name.replace(".mlp.", f".mlp.experts.{n}."): tensor.clone() for n in range(3)}
        tensors |= {f"model.layers.{n}.mlp.gate.weight": torch.randn(3, 256).half() for n in range(2)}
        names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
        return {".".join(names.get(word, word) for word in name.split(".")): t for name, t in tensors.items()}

    pocket.edit_tensors(folder := pocket.copy("exl2-2.8bpw", tmp_path), copy_mlps)
    pocket.edit_json(folder / "config.json", architectures=["MixtralForCausalLM"], num_local_experts=3)
    ids, want = pocket.expected("exl2-2.8bpw")
    assert pocket.error(logits(folder, ids), want) < 0.01


@pytest.mark.parametrize(
    ("case", "keys", "message"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ("gemma2", {"attn_logit_softcapping": -1}, "attn_logit_softcapping=-1"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"type": "dynamic", "factor": 2}}}, "dynamic RoPE is not"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "partial_rotary_factor=0.3 turns 7 channels"),
        ("phi3", {"num_key_value_heads": 4}, r"qkv_proj.weight has the shape \[192, 96\]"),
        ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok=4 is more than the 3 experts"),
        ("mixtral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("qwen3moe", {"mlp_only_layers": []}, "layers.0.mlp.gate.weight is missing"),
        ("phi3", {"architectures": ["PhimoeForCausalLM"]}, "'PhimoeForCausalLM' is not supported"),
        ("phi3", {"architectures": ["Glm4MoeLiteForCausalLM"]}, "lacks multi-head latent attention"),
        ("phi3", {"architectures": ["NemotronHForCausalLM"]}, "'NemotronHForCausalLM' .* lacks Mamba layers"),
        ("phi3", {"architectures": ["Llama4ForConditionalGeneration"]}, "lacks Llama 4's chunked attention"),
        ("phi3", {"layer_types": ["linear_attention", "full_attention"]}, "which the phi3 architecture lacks"),
        ("qwen35", {"linear_num_value_heads": 5}, "5 linear value heads cannot be shared evenly by 2"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers=3 leaves a layer with none"),
    ],
)
def test_refused_by_name(tmp_path, case, keys, message):
    families.write(tmp_path, case)
    pocket.edit_json(tmp_path / "config.json", **keys)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path, device="cpu")


def test_gpt_oss_as_it_is_published_in_mxfp4(tmp_path, device):
    """transformers dequantizes the blocks for the oracle."""
    model = families.write(tmp_path, "gptoss")
    for name, parameter in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = parameter.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed = {f"{name}_blocks": blocks, f"{name}_scales": scales}
            pocket.edit_tensors(tmp_path, lambda old: {k: v for k, v in old.items() if k != name} | packed)  # noqa: B023
    pocket.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    with LLM(tmp_path, device=device) as llm:
        errors = families.row_errors(llm, model, oracle.random_ids(20))
    assert errors.median() < 0.01 and (errors > 0.01).sum() <= 2
