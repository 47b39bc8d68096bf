"""Each architecture and kind of RoPE against transformers."""

import json

import pytest
import torch
from support import oracle, pocket

from cogmill import LLM

ORIGINAL = {"original_max_position_embeddings": 64}
STRETCH = {"short_factor": [1 + n / 20 for n in range(12)], "long_factor": [1.0 + n for n in range(12)]}
CASES = {
    "llama 1": ("Llama", {"num_key_value_heads": 4}),
    "llama, biases, tied, bf16": (
        "Llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "dtype": torch.bfloat16},
    ),
    "llama, head size 20": ("Llama", {"head_dim": 20, "vocab_size": 650}),
    "mistral": ("Mistral", {"sliding_window": None}),
    "mistral, window": ("Mistral", {"sliding_window": 37}),
    "qwen2": ("Qwen2", {"sliding_window": 9, "use_sliding_window": False}),
    "qwen2, window on one layer": ("Qwen2", {"sliding_window": 70, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "linear": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e4}}),
    "dynamic": ("Llama", {"max_position_embeddings": 140, "rope_parameters": {"rope_type": "dynamic", "factor": 9.0}}),
    "dynamic, long prompt": (
        "Llama",
        {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 3.0}},
    ),
    "llama3": (
        "Llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **ORIGINAL,
            }
        },
    ),
    "yarn": ("Qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
    "yarn, every option": (
        "Llama",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "beta_fast": 4,
                "beta_slow": 0.5,
                "truncate": False,
                "mscale": 1.0,
                "mscale_all_dim": 0.5,
                **ORIGINAL,
            }
        },
    ),
    "longrope": ("Llama", {"rope_parameters": {"rope_type": "longrope", **STRETCH, **ORIGINAL}}),
}


def bound(device, dtype=torch.float16):
    return 1e-4 if device == "cpu" else 0.05 if dtype == torch.bfloat16 else 0.01


@pytest.mark.parametrize("case", CASES)
def test_prompt_and_steps_match_transformers(tmp_path, device, case):
    family, settings = CASES[case]
    model, ids = oracle.random_model(tmp_path, family, **settings), oracle.random_ids(135)
    with LLM(tmp_path, device=device) as llm:
        got = llm.logits(ids)
        done = llm.generate(ids, **pocket.GREEDY, min_new_tokens=12, max_new_tokens=12, logprobs=20)
    with torch.no_grad():
        out = model(torch.tensor([ids]), use_cache=True)
        assert pocket.error(got, out.logits[0]) < bound(device, settings.get("dtype"))
        for token in done.logprobs:
            want = out.logits[0, -1].log_softmax(0)[[other.id for other in token.top]]
            assert pocket.error(torch.tensor([other.logprob for other in token.top]), want) < bound(
                device, settings.get("dtype")
            )
            out = model(torch.tensor([[token.id]]), past_key_values=out.past_key_values, use_cache=True)


@pytest.mark.parametrize("options", [{"speculation": "off"}, {"speculation": 5, "cache_tokens": 320}], ids=str)
def test_an_answer_that_leaves_longropes_short_context_goes_on_as_if_sent_back(tmp_path, device, options):
    rope = {"rope_type": "longrope", **STRETCH, "original_max_position_embeddings": 140}
    model, ids = oracle.random_model(tmp_path, rope_parameters=rope), oracle.random_ids(130)
    settings = {**pocket.GREEDY, "seed": 0, "ignore_eos": True, "logprobs": 20, "logit_bias": {7: 6, 8: 6}}
    with LLM(tmp_path, device=device, **options) as llm:
        llm._runtime.runs_ahead = True
        done, *others = llm.batch([ids, ids[:-1], ids, ids[:-9]], max_new_tokens=20, echo=True, **settings)
        drawn = done.logprobs[130:]
        sent_back = llm.generate(ids + [token.id for token in drawn[:11]], max_new_tokens=9, **settings)
        prompt_alone = llm.generate(ids, max_new_tokens=1, echo=True, **settings)
        assert options["speculation"] == "off" or llm.stats.accepted_tokens > 0
        pocket.assert_idle(llm)
    assert done == others[1] and done.logprobs[:130] == prompt_alone.logprobs[:130]
    assert [(one.id, one.logprob) for one in drawn[11:]] == [(one.id, one.logprob) for one in sent_back.logprobs]
    for n, token in enumerate(drawn):
        want = oracle.logits(model, ids + [before.id for before in drawn[:n]])[-1].log_softmax(0)
        got = torch.tensor([other.logprob for other in token.top])
        assert pocket.error(got, want[[other.id for other in token.top]]) < bound(device)


def test_rope_options_stretch_positions_and_base(tmp_path, device):
    oracle.random_model(tmp_path)
    ids = oracle.random_ids(300)
    with LLM(tmp_path, device=device, rope_scale=2, rope_alpha=3) as llm:
        assert llm.context_length == 512
        got = llm.logits(ids)
    stretched = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4 * 3 ** (24 / 22)}
    pocket.edit_json(tmp_path / "config.json", rope_parameters=stretched)
    assert pocket.error(got, oracle.logits(oracle.load(tmp_path), ids)) < bound(device)


def test_both_config_layouts_give_the_same_rotation(tmp_path):
    oracle.random_model(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    ids = oracle.random_ids(40)
    with LLM(tmp_path, device="cpu") as llm:
        want = llm.logits(ids)
    assert "rope_theta" not in json.loads((tmp_path / "config.json").read_text())
    pocket.edit_json(
        tmp_path / "config.json", drop=["rope_parameters"], rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2}
    )
    with LLM(tmp_path, device="cpu") as llm:
        assert torch.equal(llm.logits(ids), want)


def test_a_longer_context_adds_no_scaling_and_warns(llm, caplog):
    ids = pocket.expected("gptq-4bit")[0]
    with pocket.load("gptq-4bit", max_seq_len=512) as same:
        assert not caplog.text and torch.equal(same.logits(ids), llm.logits(ids))
    with pocket.load("gptq-4bit", max_seq_len=513) as longer:
        assert "rope_scale or rope_alpha" in caplog.text and torch.equal(longer.logits(ids), llm.logits(ids))
