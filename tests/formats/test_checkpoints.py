"""Checkpoints as they are published load to the same logits, and the rest are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import pocket
from support.pocket import POCKET

from cogmill import LLM, InputError, ModelError

IDS = pocket.expected("fp16")[0][:20]
Q = "model.layers.0.self_attn.q_proj"


def logits(model, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.logits(IDS)


@pytest.fixture
def folder(tmp_path):
    return pocket.copy("gptq-4bit", tmp_path / "a folder with spaces [1]")


def shard(folder, names, index=None):
    """Deal the tensors out in turn, so that every matrix spans the files."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: names[n % len(names)] for n, name in enumerate(sorted(tensors))}
    for file in names:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": places}))


def no_quantization_config(folder):
    (folder / "quantize_config.json").unlink()
    pocket.edit_json(folder / "config.json", drop=["quantization_config"])


def leftovers(tensors):
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name] = tensors[name].float()
        tensors[name.replace("scales", "bias")] = torch.zeros(tensors[name].shape[1]).half()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(32)


def saved_on_windows(folder):
    for n, path in enumerate(sorted(folder.glob("*.json"))):
        path.write_text(path.read_text(), encoding=["utf-8-sig", "utf-16"][n % 2], newline="\r\n")


def pickled(folder):
    torch.save({k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}, folder / "llama-4bit.pt")
    (folder / "model.safetensors").unlink()
    (folder / "training_args.bin").write_text("not weights")


def unlabelled_v2(folder):
    no_quantization_config(folder)
    pocket.edit_tensors(folder, lambda t: {k: v + 0x11111111 if k.endswith("qzeros") else v for k, v in t.items()})


NUMBERED = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
PUBLISHED = {
    "odd name": lambda f: (f / "model.safetensors").rename(f / "Wizard-7B-GPTQ-4bit.compat.no-act-order.safetensors"),
    "shards with an index": lambda f: shard(f, ["a.safetensors", "b.safetensors"], "model.safetensors.index.json"),
    "numbered shards": lambda f: shard(f, NUMBERED),
    "unnumbered shards": lambda f: shard(f, ["part a.safetensors", "part b.safetensors"]),
    "another model's index": lambda f: (f / "pytorch_model.bin.index.json").write_text(
        '{"weight_map": {"a": "gone.bin"}}'
    ),
    "no quantization config": no_quantization_config,
    "unlabelled gptq_v2": unlabelled_v2,
    "zero biases, fp32 scales, inv_freq": lambda f: pocket.edit_tensors(f, leftovers),
    "byte-order marks and CRLF": saved_on_windows,
    "a pickle": pickled,
    "tokenizer.model alone": lambda f: (f / "tokenizer.json").unlink(),
    "2023's config": lambda f: pocket.edit_json(
        f / "config.json",
        drop=["rope_parameters", "head_dim", "max_position_embeddings"],
        architectures=["LLaMAForCausalLM"],
        max_sequence_length=512,
        pad_token_id=-1,
        rope_scaling=None,
    ),
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_loads_with_the_same_logits(folder, llm, case):
    PUBLISHED[case](folder)
    assert torch.equal(logits(folder), llm.logits(IDS))


@pytest.mark.parametrize("config", [True, False])
def test_a_missing_or_all_zero_g_idx_means_consecutive_groups(folder, config):
    def set_groups(make):
        pocket.edit_tensors(folder, lambda t: {k: make(v) if k.endswith("g_idx") else v for k, v in t.items()})

    set_groups(lambda groups: groups.sort().values)
    want = logits(folder)
    if not config:
        no_quantization_config(folder)
    set_groups(torch.zeros_like)
    assert torch.equal(logits(folder), want)
    pocket.edit_tensors(folder, lambda t: {k: v for k, v in t.items() if not k.endswith("g_idx")})
    assert torch.equal(logits(folder), want)


def test_projections_quantized_differently_from_their_neighbours(folder):
    """gptqmodel's `dynamic` may leave one of q, k and v as it was."""
    from cogmill.formats.containers import open_checkpoint

    source = open_checkpoint(POCKET / "gptq-4bit", [POCKET / "gptq-4bit/model.safetensors"])
    for module in ("model.layers.0.self_attn.k_proj", "model.layers.1.mlp.up_proj"):
        plain = {f"{module}.weight": source.matrix(module, torch.device("cpu")).dequantize()}
        pocket.edit_tensors(
            folder, lambda t, m=module, p=plain: {k: v for k, v in t.items() if not k.startswith(m)} | p
        )
    ids, want = pocket.expected("gptq-4bit", "lora-robot")
    with LLM(folder, loras=pocket.LORAS) as llm:
        assert pocket.error(llm.logits(ids, "lora-robot"), want) < 0.01


def test_two_models_in_one_folder(folder, llm):
    (folder / "other.safetensors").symlink_to(POCKET / "fp16/model.safetensors")
    with pytest.raises(ModelError, match=r"model\.safetensors, other\.safetensors.*model_file"):
        LLM(folder)
    assert torch.equal(logits(folder, model_file="model.safetensors"), llm.logits(IDS))
    assert torch.equal(logits(folder / "other.safetensors"), logits(POCKET / "fp16"))
    with pytest.raises(ModelError, match=r"'nope'.*other\.safetensors"):
        LLM(folder, model_file="nope")


def shard_fault(damage):
    def apply(folder):
        shard(folder, NUMBERED, "model.safetensors.index.json")
        damage(folder / NUMBERED[1])

    return apply


def config(name="config.json", **changes):
    return lambda folder: pocket.edit_json(folder / name, **changes)


def tensors(**changes):
    return lambda folder: pocket.edit_tensors(folder, lambda t: t.update({f"{Q}.{k}": v for k, v in changes.items()}))


REFUSED = {
    "00002-of-00002.safetensors: No such file": shard_fault(lambda file: file.unlink()),
    "00002-of-00002.safetensors is damaged or cut short": shard_fault(
        lambda file: file.write_bytes(file.read_bytes()[:-9])
    ),
    "00002-of-00002.safetensors is a Git LFS pointer": shard_fault(
        lambda file: file.write_text("version https://git-lfs.github.com/spec/v1")
    ),
    "index.json points to '../model.safetensors'": lambda f: (f / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../model.safetensors"}}'
    ),
    "quant_method='awq'": config(quantization_config={"quant_method": "awq"}),
    "quant_method='exl3'": config(quantization_config={"quant_method": "exl3"}),
    "quant_method='hqq'": config(quantization_config={"quant_method": "hqq"}),
    "checkpoint_format='marlin'": config("quantize_config.json", checkpoint_format="marlin"),
    "format='gptq_p'": config("quantize_config.json", format="gptq_p"),
    "is_marlin_format=True": config("quantize_config.json", is_marlin_format=True),
    "zero-point format is ambiguous": config("quantize_config.json", format="gptq_v2", checkpoint_format="gptq_v2"),
    "qweight is laid out as in AWQ": tensors(qweight=torch.zeros(256, 32).int()),
    "trellis is a EXL3 tensor": tensors(trellis=torch.zeros(1)),
    "B is a Marlin tensor": tensors(B=torch.zeros(1)),
    "SCB is a bitsandbytes 8-bit tensor": tensors(SCB=torch.zeros(1)),
    "g_idx should use each of the groups 0 to 1": tensors(g_idx=torch.arange(256).int() - 1),
    "scales holds values that are not finite": tensors(scales=torch.full((2, 256), torch.inf)),
    "'MambaForCausalLM' is not supported": config(architectures=["MambaForCausalLM"]),
    "rope_type='spiral'": config(rope_parameters={"rope_type": "spiral"}),
    "linear RoPE needs a factor": config(rope_parameters={"rope_type": "linear"}),
    "hidden_act='gelu'": config(hidden_act="gelu"),
    "model.layers.1.* has no place": config(num_hidden_layers=1),
    "model.layers.2.* is missing": config(num_hidden_layers=3),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "tokenizer.json is not a tokenizer": lambda f: (f / "tokenizer.json").write_text("{}"),
    "holds no weights": lambda f: (f / "model.safetensors").unlink(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name(folder, message):
    REFUSED[message](folder)
    with pytest.raises(ModelError, match=message):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("weights/typo", {}, ModelError, "weights/typo does not exist"),
        (POCKET / "lora-pirate", {}, ModelError, "is an adapter, not a model"),
        (POCKET / "fp16", {"loras": {"a": POCKET / "fp16"}}, ModelError, "neither adapter_model"),
        (POCKET / "fp16", {"max_seq_length": 9}, InputError, "did you mean 'max_seq_len'"),
        (POCKET / "fp16", {"max_batch": 0}, InputError, "max_batch=0.*1"),
        (POCKET / "fp16", {"device": "cuda:99"}, InputError, "cuda:99.*CUDA devices"),
        (POCKET / "fp16", {"revision": "main"}, InputError, "only to a Hub id"),
        (POCKET / "fp16", {"gpu_layers": 3}, InputError, "gpu_layers=3 cannot be had: the device is cpu"),
        (
            POCKET / "fp16",
            {"runtime": "llamacpp"},
            ModelError,
            "safetensors file, which runtime='llamacpp' cannot read",
        ),
        (POCKET / "fp16", {"runtime": "exllamav2", "device": "cpu"}, ModelError, "needs a CUDA device"),
        (POCKET / "fp16", {"cache_tokens": 64, "max_seq_len": 512}, InputError, "64 is less than max_seq_len=512"),
    ],
)
def test_bad_load_options(model, options, error, message):
    with pytest.raises(error, match=message):
        LLM(model, **options)
