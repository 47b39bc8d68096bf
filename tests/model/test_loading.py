"""`cogmill inspect` reports what loading takes."""

import json
import weakref

import pytest
import torch
from support import pocket, second_device

from bench.cases import storages
from bench.synthetic import Shape, write_model
from cogmill import LLM
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.tensors import Tensors
from cogmill.kernels.backend import cpu_backend, reference_backend
from cogmill.model.loading import load_stage, weight_bytes


def tied(folder, vocabulary):
    write_model(folder, Shape(576, 1536, 1, 9, 3, vocabulary), "gptq")
    pocket.edit_json(folder / "config.json", tie_word_embeddings=True)
    pocket.edit_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if name != "lm_head.weight"})
    return folder


@pytest.mark.parametrize("model", [*pocket.MODELS, 2048, 2000])
@pytest.mark.parametrize("layout", ["cpu", "gpu"])
def test_the_size_of_the_weights_is_known_before_they_are_read(tmp_path, model, layout):
    folder = pocket.POCKET / model if model in pocket.MODELS else tied(tmp_path, model)
    checkpoint = open_checkpoint(folder, list(folder.glob("*.safetensors")))
    backend = cpu_backend() if layout == "cpu" else reference_backend(torch.device("cpu"), torch.half, "")
    checkpoint.check_indices()
    held = sum(dict(storages(load_stage(checkpoint, [], backend))).values())
    # Left out are norms and permutations, and the wider code of an EXL2 block that has two, all large in a tiny model.
    assert 0.92 * held < weight_bytes(checkpoint, backend) <= held


def test_a_gpu_holds_a_tied_embedding_once_whatever_its_size(tmp_path):
    """Gemma 3's vocabulary is not whole tiles, and its embedding is a fifth of a quantized model."""
    checkpoint = open_checkpoint(tied(tmp_path, 20000), [file := tmp_path / "model.safetensors"])
    model = load_stage(checkpoint, [], reference_backend(torch.device("cpu"), torch.half, ""))
    assert sum(dict(storages(model)).values()) < 1.1 * file.stat().st_size


def test_a_file_larger_than_the_hosts_memory_is_read_a_tensor_at_a_time(tmp_path):
    """The file is sparse: beside the model, it holds a terabyte of a table that old checkpoints saved."""
    path = pocket.copy("gptq-4bit", tmp_path) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:end]), content[end:]
    header["rope.cos_cached"] = {"dtype": "U8", "shape": [2**40], "data_offsets": [len(data), len(data) + 2**40]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data)
        file.truncate(file.tell() + 2**40)
    ids, want = pocket.expected("gptq-4bit")
    try:
        with LLM(path.parent, device="cpu") as llm:
            assert pocket.error(llm.logits(ids), want) < 0.01
    finally:
        path.unlink()


def test_the_loader_holds_few_of_the_files_tensors_at_once(monkeypatch):
    folder, read, alive, most = pocket.POCKET / "gptq-4bit", Tensors.read, [], [0]

    def watched(tensors, name):
        alive.append(weakref.ref((tensor := read(tensors, name)).untyped_storage()))
        most[0] = max(most[0], sum(storage() is not None for storage in alive))
        return tensor

    monkeypatch.setattr(Tensors, "read", watched)
    with second_device.installed(monkeypatch):
        backend = reference_backend(second_device.CARD, torch.half, "")
        load_stage(open_checkpoint(folder, [folder / "model.safetensors"]), [], backend)
    assert len(alive) > 60 and most[0] <= 5
