"""config.json as transformers reads it."""

import json

import pytest
import transformers
from support import pocket

from cogmill import LLM, ModelError
from cogmill.formats.architectures import ARCHITECTURES
from cogmill.formats.config import read_config

LINEAR = {"type": "linear", "factor": 4.0}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(
    "given",
    [{}, {"hidden_size": 2048, "num_attention_heads": 64}, {"use_sliding_window": True}, {"sliding_window": None}],
)
def test_missing_keys_take_the_architectures_own_defaults(tmp_path, name, given):
    model_type = {"gemma3": "gemma3_text"}.get(name, name.replace("moe", "_moe"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **given}))
    if name == "gemma3" and "sliding_window" in given:
        with pytest.raises(ModelError, match="needs a window"):
            read_config(tmp_path)
        return
    ours, theirs = read_config(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert read_config(tmp_path) == ours, "transformers writes out the same model"
    assert (ours.vocabulary, ours.hidden, ours.inner, ours.heads, ours.kv_heads, ours.eps, ours.tied) == (
        *(theirs.vocab_size, theirs.hidden_size, theirs.intermediate_size, theirs.num_attention_heads),
        *(theirs.num_key_value_heads, theirs.rms_norm_eps, theirs.tie_word_embeddings),
    )
    assert ours.head_dim == (getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads)
    assert ours.rope.max_position_embeddings == theirs.max_position_embeddings
    ropes = theirs.rope_parameters
    assert ours.rope.rope_theta == ropes.get("full_attention", ropes)["rope_theta"]
    assert (ours.local_rope and ours.local_rope.rope_theta) == ropes.get("sliding_attention", {}).get("rope_theta")
    assert ours.attention_scale == getattr(theirs, "query_pre_attn_scalar", ours.head_dim) ** -0.5
    assert ours.attention_cap == getattr(theirs, "attn_logit_softcapping", None)
    assert ours.logit_cap == getattr(theirs, "final_logit_softcapping", None)
    assert bool(ours.mixture) == hasattr(theirs, "num_experts")
    if mixture := ours.mixture:
        assert (mixture.experts, mixture.top_k) == (theirs.num_experts, theirs.num_experts_per_tok)
        assert mixture.inner == getattr(theirs, "moe_intermediate_size", theirs.intermediate_size)
        assert mixture.shared_inner == getattr(theirs, "shared_expert_intermediate_size", 0)
        assert mixture.normalize == getattr(theirs, "norm_topk_prob", True)
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * theirs.num_hidden_layers
    window = getattr(theirs, "sliding_window", None)
    assert list(ours.windows) == [window if kind == "sliding_attention" else None for kind in kinds]


def test_null_key_value_heads_are_as_many_as_the_query_heads(tmp_path):
    content = {"model_type": "qwen2", "num_attention_heads": 16, "num_key_value_heads": None}
    (tmp_path / "config.json").write_text(json.dumps(content))
    assert read_config(tmp_path).kv_heads == transformers.AutoConfig.from_pretrained(tmp_path).num_key_value_heads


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
