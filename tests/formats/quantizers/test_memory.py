"""What each format takes in the GPU's layout, once loaded and on the way."""

import weakref

import pytest
import torch
from support import pocket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.cases import storages
from bench.synthetic import QUANTIZATION_CONFIGS, Shape, write_model
from cogmill.formats.containers import open_checkpoint
from cogmill.kernels.backend import cpu_backend, reference_backend
from cogmill.model.loading import load_stage, weight_bytes

GPU = reference_backend(torch.device("cpu"), torch.half, "")
SHAPES = {"dense": Shape(1024, 1024, 2, 8, 2, 128), "mixture": Shape(1024, 1024, 1, 8, 2, 128, experts=4, top_k=2)}
MATRIX = 1024 * 1024 * 2  # the largest of either, dequantized


class Peaks(TorchDispatchMode):
    """The most bytes that operations' results held at once, in all and as matrices of floats."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes, self.dequantized = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        for tensor in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if (address := (storage := tensor.untyped_storage()).data_ptr()) not in given:  # so it is not a view
                self.live[address] = storage.nbytes(), tensor.is_floating_point() and storage.nbytes() >= MATRIX / 4
                weakref.finalize(storage, self.live.pop, address, None)
        self.bytes = max(self.bytes, sum(size for size, _ in self.live.values()))
        self.dequantized = max(self.dequantized, sum(size for size, floats in self.live.values() if floats))
        return result


def opened(folder):
    checkpoint = open_checkpoint(folder, list(folder.glob("*.safetensors")))
    checkpoint.check_indices()
    return checkpoint, checkpoint.tensors.files[0].stat().st_size


def held(model):
    return sum(dict(storages(model)).values())


@pytest.mark.parametrize("layout", sorted({*QUANTIZATION_CONFIGS, "exl2"} - {"mxfp4"}))  # which packs only experts
@pytest.mark.parametrize("shape", SHAPES)
def test_weights_stay_packed_from_the_file_to_the_model(tmp_path, shape, layout):
    checkpoint, file = opened(write_model(tmp_path, SHAPES[shape], layout))
    with Peaks() as peaks:
        size = held(load_stage(checkpoint, [], GPU))
    most = 1.15 if layout == "nvfp4" else 1.1  # its scales widen to 16 bits, so 4.5 bits for a weight become 5
    assert size <= most * file and 0.92 * size < weight_bytes(checkpoint, GPU) <= size
    assert peaks.dequantized <= MATRIX
    assert size <= peaks.bytes <= size + 5 * MATRIX  # a byte for each code in hand, and one product as it is stacked


def test_the_count_of_dequantized_bytes_sees_two_matrices(tmp_path):
    checkpoint, _ = opened(write_model(tmp_path, SHAPES["dense"], "fp8"))
    modules = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up")]
    with Peaks() as peaks:
        [checkpoint.matrix(module, GPU.device).dequantize() for module in modules]
    assert peaks.dequantized >= 2 * MATRIX


@pytest.mark.parametrize("model", pocket.MORE_FORMATS)
@pytest.mark.parametrize("backend", [GPU, cpu_backend()], ids=["gpu", "cpu"])
def test_real_checkpoints_take_little_more_than_their_files(model, backend):
    checkpoint, file = opened(pocket.POCKET / model)
    size = held(load_stage(checkpoint, [], backend))
    assert size <= 1.1 * file and 0.92 * size < weight_bytes(checkpoint, backend) <= size
