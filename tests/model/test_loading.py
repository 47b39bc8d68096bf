"""`cogmill inspect` reports what loading takes."""

import pytest
import torch
from support import pocket

from bench.cases import storages
from bench.synthetic import Shape, write_model
from cogmill.formats.checkpoint import Checkpoint
from cogmill.kernels.backend import cpu_backend, reference_backend
from cogmill.model.loading import load_model, weight_bytes


def tied(folder, vocabulary):
    write_model(folder, Shape(576, 1536, 1, 9, 3, vocabulary), "gptq")
    pocket.edit_json(folder / "config.json", tie_word_embeddings=True)
    pocket.edit_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if name != "lm_head.weight"})
    return folder


@pytest.mark.parametrize("model", [*pocket.MODELS, 2048, 2000])
@pytest.mark.parametrize("layout", ["cpu", "gpu"])
def test_the_size_of_the_weights_is_known_before_they_are_read(tmp_path, model, layout):
    folder = pocket.POCKET / model if model in pocket.MODELS else tied(tmp_path, model)
    checkpoint = Checkpoint(folder, list(folder.glob("*.safetensors")))
    backend = cpu_backend() if layout == "cpu" else reference_backend(torch.device("cpu"), torch.half, "")
    checkpoint.check_indices()
    held = sum(dict(storages(load_model(checkpoint, [], backend, lambda _: None))).values())
    # Left out are norms and permutations, and the wider code of an EXL2 block that has two, all large in a tiny model.
    assert 0.92 * held < weight_bytes(checkpoint, backend) <= held


def test_a_gpu_holds_a_tied_embedding_once_whatever_its_size(tmp_path):
    """Gemma 3's vocabulary is not whole tiles, and its embedding is a fifth of a quantized model."""
    checkpoint = Checkpoint(tied(tmp_path, 20000), [file := tmp_path / "model.safetensors"])
    model = load_model(checkpoint, [], reference_backend(torch.device("cpu"), torch.half, ""), lambda _: None)
    assert sum(dict(storages(model)).values()) < 1.1 * file.stat().st_size
