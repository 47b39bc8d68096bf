"""Adapters of every kind against PEFT, and the refusal of those that cannot be applied."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import oracle, pocket
from support.oracle import trained
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, InputError, ModelError

ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "some modules of one layer": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    "rank 80, patterns": {"r": 80, "rank_pattern": {"layers.0.mlp.up_proj": 3}, "alpha_pattern": {"(q|k)_proj": 3}},
    "dora": {"use_dora": True},
    "dora on the head": {"use_dora": True, "target_modules": ["q_proj", "lm_head"]},
    "biases": {"lora_bias": True, "bias": "all"},
    "lora on the embedding and the head": {"target_modules": ["q_proj", *ENDS]},
    "saved embedding and head": {"modules_to_save": ENDS},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved embedding, tying kept": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "trained rows": {"trainable_token_indices": [5, 300]},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_matches_peft_beside_the_base_and_another_adapter(tmp_path, device, kind, tied):
    base = oracle.random_model(tmp_path / "base", attention_bias=True, tie_word_embeddings=tied)
    ids = [5, 300, *oracle.random_ids(20)]
    want = {None: oracle.logits(base, ids)}
    for name, settings in (("other", {"r": 20}), ("it", KINDS[kind])):
        want[name] = oracle.logits(trained(oracle.load(tmp_path / "base"), tmp_path / name, **settings), ids)
    assert pocket.error(want["it"], want[None]) > 0.03
    with LLM(tmp_path / "base", loras={name: tmp_path / name for name in ("other", "it")}, device=device) as llm:
        for name, logits in want.items():
            assert pocket.error(llm.logits(ids, name), logits) < (1e-3 if device == "cpu" else 0.01)
        settings = {"seed": 1, "max_new_tokens": 9, "min_new_tokens": 9, "logprobs": 1}
        together = [llm.stream(ids, lora=name, **settings) for name in want]
        assert [stream.result() for stream in together] == [llm.generate(ids, lora=name, **settings) for name in want]


@pytest.mark.parametrize("model", ["gptq-4bit", "exl2-2.8bpw"])
def test_dora_on_reordered_quantized_weights(tmp_path, device, model):
    from cogmill.formats.containers import open_checkpoint
    from cogmill.formats.quantized import dense

    checkpoint, base = (
        open_checkpoint(POCKET / model, list((POCKET / model).glob("*.safetensors"))),
        oracle.load(POCKET / "fp16"),
    )
    weights = {
        f"{module}.weight": dense(checkpoint.matrix(module, torch.device("cpu"))) for module in checkpoint.shapes
    }
    base.load_state_dict(weights, strict=False)
    ids, want = pocket.expected(model)
    assert pocket.error(oracle.logits(base, ids), want) < 1e-3
    adapted = trained(base, tmp_path, use_dora=True, lora_alpha=2)
    with pocket.load(model, loras={"dora": tmp_path}, device=device) as llm:
        assert pocket.error(llm.logits(ids, "dora"), oracle.logits(adapted, ids)) < 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("settings", [{"modules_to_save": ENDS}, {"target_modules": ["q_proj", *ENDS]}, {}])
def test_a_larger_vocabulary_comes_with_its_own_tokenizer(tmp_path, device, settings, tied):
    base = oracle.random_model(tmp_path / "base", tie_word_embeddings=tied)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens([f"<new{n}>" for n in range(150)])
    base.resize_token_embeddings(790, mean_resizing=False)
    adapted, ids = trained(base, tmp_path / "more", **settings), [1, 789, 640, 17]
    with pytest.raises(ModelError, match="640 to 790 tokens, but holds no tokenizer"):
        LLM(tmp_path / "base", loras={"more": tmp_path / "more"})
    tokenizer.save_pretrained(tmp_path / "more")
    with LLM(tmp_path / "base", loras={"more": tmp_path / "more"}, device=device) as llm:
        assert pocket.error(llm.logits(ids, "more"), oracle.logits(adapted, ids)) < (1e-3 if device == "cpu" else 0.01)
        assert llm.generate("<new3>", lora="more", logit_bias={789: 100}, max_new_tokens=1).text == "<new149>"
        assert llm.logits([1, 2]).shape == (2, 640)
        assert max(llm.generate([1], temperature=5, top_k=0, min_new_tokens=60, max_new_tokens=60).token_ids) < 640
        with pytest.raises(InputError, match=r"789.*below 640"):
            llm.generate(ids)
        with pytest.raises(InputError, match=r"lora_scale=0.5.*whole tensors"):
            llm.generate(ids, lora="more", lora_scale=0.5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("settings", "saves_ends"),
    [
        ({"modules_to_save": ENDS}, True),
        ({"target_modules": ["q_proj", *ENDS]}, True),
        ({"target_modules": ["q_proj", *ENDS]}, False),
        ({"target_modules": ["lm_head"], "use_dora": True}, True),
        ({"trainable_token_indices": [17, 639]}, True),
        ({}, True),
    ],
)
def test_a_padded_base_that_was_resized_to_its_tokenizer(tmp_path, device, settings, saves_ends, tied):
    base, ids = oracle.random_model(tmp_path / "base", vocab_size=704, tie_word_embeddings=tied), [1, 639, 17, 300]
    want = {None: oracle.logits(base, ids)}
    base.resize_token_embeddings(640)
    adapted = trained(base, tmp_path / "less", **settings)
    adapted.save_pretrained(tmp_path / "less", save_embedding_layers=saves_ends)
    want["less"] = oracle.logits(adapted, ids)
    with LLM(tmp_path / "base", loras={"less": tmp_path / "less"}, device=device) as llm:
        for name, logits in want.items():
            assert pocket.error(llm.logits(ids, name), logits) < (1e-3 if device == "cpu" else 0.01)
        drawn = {"seed": 1, "temperature": 5, "top_k": 0, "min_new_tokens": 20, "max_new_tokens": 20, "logprobs": 1}
        together = [llm.stream(ids, lora=name, **drawn) for name in want]
        assert [stream.result() for stream in together] == [llm.generate(ids, lora=name, **drawn) for name in want]
        with pytest.raises(InputError, match=r"700.*below 640"):
            llm.generate([700], lora="less")


def test_lora_scale_multiplies_the_update(tmp_path, llm):
    half = pocket.copy("lora-pirate", tmp_path)
    pocket.edit_json(half / "adapter_config.json", lora_alpha=8)
    settings = {**GREEDY, "logprobs": 0, "max_new_tokens": 5}
    with pocket.load("gptq-4bit", loras={"half": half}) as halved:
        want = [token.logprob for token in halved.generate(HELLO, lora="half", **settings).logprobs]
    got = [token.logprob for token in llm.generate(HELLO, lora="lora-pirate", lora_scale=0.5, **settings).logprobs]
    assert got == pytest.approx(want, abs=1e-5)
    assert llm.generate(HELLO, **GREEDY, lora="lora-pirate", lora_scale=0).text == ANSWERS[HELLO]["base"]


@pytest.mark.parametrize(
    "change",
    [
        lambda name, tensor: (f"base_model.model.{name}", tensor),
        lambda name, tensor: (name.removeprefix("base_model.model."), tensor),
        lambda name, tensor: (name.replace(".weight", ".default.weight"), tensor),
        lambda name, tensor: (name, tensor.bfloat16()),
    ],
    ids=["extra prefix", "no prefix", "adapter name", "bf16"],
)
def test_keys_and_types_as_other_tools_save_them(tmp_path, change):
    pocket.edit_tensors(
        folder := pocket.copy("lora-pirate", tmp_path), lambda tensors: dict(change(*item) for item in tensors.items())
    )
    with pocket.load("fp16", loras={"a": folder, "file": folder / "adapter_model.safetensors"}) as llm:
        assert llm.generate(HELLO, **GREEDY, lora="a").text == llm.generate(HELLO, **GREEDY, lora="file").text
        assert llm.generate(HELLO, **GREEDY, lora="a").text == ANSWERS[HELLO]["lora-pirate"]


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {f"encoder.{name}": tensor for name, tensor in t.items()}, "encoder.*not a LoRA tensor"),
        (lambda t: {f"vision_tower.{name}": tensor for name, tensor in t.items()}, "no adapter tensors for a language"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.zeros(8, 4096)}), r"\[8, 4096\].*\[8, 256\].*another base"),
        (lambda t: t.update({Q.replace(".0.", ".9.") + ".lora_A.weight": torch.zeros(8, 256)}), "layers.9.*no module"),
        (lambda t: t.__delitem__(f"{Q}.lora_B.weight"), "without both"),
        (lambda t: t.update({f"{Q}.weight": torch.zeros(256, 256)}), "q_proj.weight cannot be applied"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(256)}), "use_dora=False"),
        (lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan) is None, "lora_A.weight holds values that are not finite"),
        (lambda t: t.clear(), "holds no adapter tensors"),
    ],
)
def test_tensors_that_cannot_be_applied_are_refused_by_name(tmp_path, change, message):
    pocket.edit_tensors(folder := pocket.copy("lora-pirate", tmp_path), change)
    with pytest.raises(ModelError, match=f"(?=.*adapter_model.safetensors).*{message}"):
        pocket.load("fp16", loras={"a": folder})


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"use_qalora": True},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [1]},
        {"future_config": {"a": 1}},
    ],
)
def test_other_maths_is_refused_by_name(tmp_path, setting):
    pocket.edit_json((folder := pocket.copy("lora-pirate", tmp_path)) / "adapter_config.json", **setting)
    with pytest.raises(ModelError, match=f"adapter_config.json: {next(iter(setting))}="):
        pocket.load("fp16", loras={"a": folder})


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = pocket.copy("lora-robot", tmp_path)
    torch.save(
        {**load_file(POCKET / "lora-pirate/adapter_model.safetensors"), "x": Payload()}, folder / "adapter_model.bin"
    )
    with pytest.raises(ModelError, match=r"adapter_model\.bin.*could run code"):
        pocket.load("fp16", loras={"a": folder})
    assert not (tmp_path / "ran").exists()
