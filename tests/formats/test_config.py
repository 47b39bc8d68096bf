"""config.json as transformers reads it."""

import json
import types

import pytest
import transformers
from support import pocket

from cogmill import LLM, ModelError
from cogmill.formats.config.architectures import ARCHITECTURES
from cogmill.formats.config.model import read_config

LINEAR = {"type": "linear", "factor": 4.0}
MODEL_TYPES = {name: name.replace("moe", "_moe") for name in ARCHITECTURES} | {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4unified": "gemma4_unified_text",
    "gptoss": "gpt_oss",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3next": "qwen3_next",
    "qwen25vl": "qwen2_5_vl_text",
    "qwen3vl": "qwen3_vl_text",
    "qwen3vlmoe": "qwen3_vl_moe_text",
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(
    "given",
    [{}, {"hidden_size": 2048, "num_attention_heads": 64}, {"use_sliding_window": True}, {"sliding_window": None}],
)
def test_missing_keys_take_the_architectures_own_defaults(tmp_path, name, given):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": MODEL_TYPES[name], **given}))
    if name.startswith(("gemma3", "gemma4")) and "sliding_window" in given:
        with pytest.raises(ModelError, match="needs a window"):
            read_config(tmp_path)
        return
    ours, theirs = read_config(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert read_config(tmp_path) == ours, "transformers writes out the same model"
    theirs, attention = types.SimpleNamespace(**theirs.to_dict()), ours.attention
    assert (ours.vocabulary, ours.hidden, attention.heads, attention.kv_heads, ours.eps, ours.tied) == (
        *(theirs.vocab_size, theirs.hidden_size, theirs.num_attention_heads, theirs.num_key_value_heads),
        *(theirs.rms_norm_eps, getattr(theirs, "tie_word_embeddings", False)),
    )
    assert ours.inner == getattr(theirs, "intermediate_size", ours.inner)
    assert attention.head_dim == (getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads)
    assert ours.rope.settings.max_position_embeddings == theirs.max_position_embeddings
    ropes, local = theirs.rope_parameters, ours.local_rope and ours.local_rope.settings
    assert ours.rope.settings.rope_theta == ropes.get("full_attention", ropes)["rope_theta"]
    assert (local and local.rope_theta) == ropes.get("sliding_attention", {}).get("rope_theta")
    divisor = 1 if name.startswith("gemma4") else getattr(theirs, "query_pre_attn_scalar", attention.head_dim)
    assert attention.scale == divisor**-0.5
    assert attention.cap == getattr(theirs, "attn_logit_softcapping", None)
    assert ours.logit_cap == getattr(theirs, "final_logit_softcapping", None)
    experts = getattr(theirs, "num_experts", None) or getattr(theirs, "num_local_experts", None)
    assert bool(ours.mixture) == bool(experts)
    if mixture := ours.mixture:
        assert (mixture.experts, mixture.top_k) == (experts, theirs.num_experts_per_tok)
        assert mixture.inner == (getattr(theirs, "moe_intermediate_size", None) or theirs.intermediate_size)
        assert mixture.shared_inner == getattr(theirs, "shared_expert_intermediate_size", 0)
        assert mixture.normalize == getattr(theirs, "norm_topk_prob", True)
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * theirs.num_hidden_layers
    windows = {"sliding_attention": getattr(theirs, "sliding_window", None), "full_attention": None}
    if ARCHITECTURES[name].window == "never":  # transformers keeps a key that the model does not read
        windows["sliding_attention"] = None
    assert [getattr(mixer, "window", "recurrent") for mixer in ours.mixers] == [
        windows.get(kind, "recurrent") for kind in kinds
    ]


def test_null_key_value_heads_are_as_many_as_the_query_heads(tmp_path):
    content = {"model_type": "qwen2", "num_attention_heads": 16, "num_key_value_heads": None}
    (tmp_path / "config.json").write_text(json.dumps(content))
    assert (
        read_config(tmp_path).attention.kv_heads
        == transformers.AutoConfig.from_pretrained(tmp_path).num_key_value_heads
    )


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({"max_sequence_length": 16384, "rope_scaling": LINEAR}, 16384),  # Vicuna 16k
        ({"max_sequence_length": 2048, "rope_scaling": LINEAR}, 4096),  # left over from a conversion
        ({"max_sequence_length": 16384}, 4096),  # nothing stretches the positions
        ({"rope_scaling": LINEAR}, 4096),
        ({"max_sequence_length": 900, "max_position_embeddings": None, "architectures": ["MistralForCausalLM"]}, 900),
    ],
)
def test_max_sequence_length(tmp_path, keys, context):
    folder = pocket.copy("fp16", tmp_path)
    pocket.edit_json(folder / "config.json", **{"max_position_embeddings": 4096, **keys})
    with LLM(folder, device="cpu", max_batch=1) as llm:
        assert llm.context_length == context


def test_a_model_that_attends_both_ways_is_refused(tmp_path):
    folder = pocket.copy("fp16", tmp_path)
    pocket.edit_json(folder / "config.json", is_causal=True)
    assert read_config(folder).layers == 2
    pocket.edit_json(folder / "config.json", is_causal=False)
    with pytest.raises(ModelError, match="is_causal=False"):
        LLM(folder, device="cpu")
