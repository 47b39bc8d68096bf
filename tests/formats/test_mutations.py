"""Damaged files load correctly or raise a `ModelError` that names a file. Nothing else may happen."""

import json
import random
import re

import pytest
import torch
from support import pocket

from cogmill import LLM, ModelError
from cogmill.formats import gguf
from cogmill.formats.config.model import read_config
from cogmill.formats.quantizers.settings import read_settings
from cogmill.text.tokenizers.folder import load_tokenizer

IDS = pocket.expected("fp16")[0][:8]
JUNK = [
    None,
    -1,
    0,
    3,
    2**40,
    1.5,
    float("nan"),
    float("inf"),
    True,
    "",
    "x",
    "\ud800",
    [],
    [1],
    ["a"],
    {},
    {"a": 1},
    [{}],
]


def outcome(folder):
    """The logits, or None for a refusal."""
    try:
        with LLM(folder, device="cpu", max_batch=1, speculation="off") as llm:
            llm.generate("a", max_new_tokens=1)
            return llm.logits(IDS)
    except ModelError as error:
        return refusal(error, folder)


def refusal(error, folder):
    assert re.search(rf"{re.escape(str(folder))}(/[\w.]+|:)", str(error)), error


def reading(folder):
    """All that a load takes from the folder's configs, or None for a refusal."""
    try:
        tokenizer = load_tokenizer(folder)
        told = {name: value for name, value in vars(tokenizer).items() if not name.startswith("_")}
        return read_config(folder), read_settings(folder), told
    except ModelError:
        return None


# Keys whose other valid values describe another valid model, so that the logits may differ.
MEANINGFUL = {"rms_norm_eps", "rope_theta", "rope_parameters", "lora_alpha", "alpha_pattern", "use_rslora"}


def junk_in(path):
    """Put junk in one key of the file after another. Yields the key, and whether the result may be another model."""
    original, rng = path.read_text(), random.Random(path.name)
    for _ in range(70):
        content = json.loads(original)
        nested = [value for value in content.values() if isinstance(value, dict) and value]
        target = rng.choice(nested) if nested and rng.random() < 0.25 else content
        key = rng.choice(sorted(target))
        target[key] = rng.choice(JUNK)
        path.write_text(json.dumps(content))
        yield (key, target[key]), key in MEANINGFUL or target is content.get("alpha_pattern")


@pytest.mark.parametrize(
    "name", ["config.json", "quantize_config.json", "tokenizer_config.json", "generation_config.json"]
)
def test_configs(tmp_path, name):
    model, refused = pocket.copy("gptq-4bit", tmp_path), 0
    want, undamaged = outcome(model), reading(model)
    for change, meaningful in junk_in(model / name):
        if reading(model) == undamaged:  # the key is never read, so a load would show nothing new
            continue
        if (got := outcome(model)) is None:
            refused += 1
        else:
            assert got.isfinite().all() if meaningful else torch.equal(got, want), change
    assert refused


def test_an_adapters_config(tmp_path, llm):
    lora, want, refused = pocket.copy("lora-robot", tmp_path), llm.logits(IDS, "lora-robot"), 0
    for change, meaningful in junk_in(lora / "adapter_config.json"):
        try:
            with llm.borrow_lora(lora) as name:
                got = llm.logits(IDS, name)
        except ModelError as error:
            refusal(error, lora)
            refused += 1
        else:
            assert got.isfinite().all() if meaningful else torch.equal(got, want), change
    assert refused


@pytest.mark.parametrize("model", ["gptq-4bit", "exl2-2.8bpw"])
def test_tensor_headers(tmp_path, model):
    folder, rng = pocket.copy(model, tmp_path), random.Random(model)
    (path,), want = folder.glob("*.safetensors"), outcome(folder)
    original = path.read_bytes()
    size = int.from_bytes(original[:8], "little")
    for _ in range(120):
        header = json.loads(original[8 : 8 + size])
        name = rng.choice([name for name in header if name != "__metadata__"])
        entry = header[name]
        match rng.randrange(5):
            case 0:
                entry["shape"] = rng.choice([entry["shape"][::-1], [1, *entry["shape"]], [], [0], [2**40, 2**40]])
            case 1:  # bfloat16 in place of float16 would be another valid model
                entry["dtype"] = rng.choice(["I32", "U32", "F32", "I16", "F16", "U8", "F8_E4M3", "BOOL", "nonsense"])
            case 2:
                entry["data_offsets"][rng.randrange(2)] += rng.choice([-4, 4, 2**40])
            case 3:
                header[rng.choice([f"{name}x", name.replace(".0.", ".7."), f"../{name}"])] = header.pop(name)
            case 4:
                entry[rng.choice(sorted(entry))] = rng.choice(JUNK)
        if header == json.loads(original[8 : 8 + size]):
            continue
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text + original[8 + size :])
        got = outcome(folder)
        assert got is None or torch.equal(got, want), (name, entry)


@pytest.mark.parametrize(
    ("model", "table"), [("exl2-2.8bpw", "q_groups"), ("exl2-2.8bpw", "q_invperm"), ("gptq-4bit", "g_idx")]
)
def test_group_tables(tmp_path, model, table):
    folder, rng = pocket.copy(model, tmp_path), random.Random(table)
    (path,), want = folder.glob("*.safetensors"), outcome(folder)
    original, refused = path.read_bytes(), 0

    def mutate(tensors):
        values = tensors[rng.choice([name for name in sorted(tensors) if name.endswith(table)])]
        values[rng.randrange(len(values))] = rng.choice([-32768, -1, 0, 1, 2, 3, 7, 8, 255, 256, 32767])

    for _ in range(50):
        path.write_bytes(original)
        pocket.edit_tensors(folder, mutate)
        got = outcome(folder)
        refused += got is None
        # Moving a row to another real group gives a valid matrix, which nothing could tell from the true one.
        assert got is None or (got.isfinite().all() if table != "q_invperm" else torch.equal(got, want))
    assert refused > 25


def test_gguf_headers(tmp_path):
    original, rng, refused = (pocket.POCKET / "gguf/lora-pirate.gguf").read_bytes(), random.Random(0), 0
    path = tmp_path / "a.gguf"
    for _ in range(300):
        data = bytearray(original[: rng.choice([None, None, rng.randrange(5, 3000)])])
        data[rng.randrange(4, min(len(data), 2000))] = rng.choice([0, 9, 255])
        path.write_bytes(data)
        try:
            assert len(gguf.read_header(path).tensors) <= 28 or data[8:16] != original[8:16]
        except ModelError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 100
