"""4-bit GPTQ Llama through the first exllama. Its extension's state is global, so a process can hold one model."""

import importlib
import json
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from cogmill.adapters.startup import StartupAdapters
from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.architectures import Modules
from cogmill.formats.config.model import EMBEDDING, HEAD, ModelConfig
from cogmill.formats.containers import open_checkpoint
from cogmill.model.layers.rope import natural_length, warn_if_unscaled
from cogmill.options import LoadOptions
from cogmill.runtimes.outside import extensions
from cogmill.runtimes.outside.exllama_common import (
    ADVICE,
    CHUNK,
    LibraryAdapter,
    adapter_tokenizers,
    check_gptq,
    has_flash_attn,
    rope_tables,
)
from cogmill.runtimes.outside.serial import SerialRuntime
from cogmill.sources.locate import ModelFiles
from cogmill.text.tokenizers.folder import load_tokenizer

_in_use = threading.Lock()


class ExLlamaRuntime(SerialRuntime):
    def __init__(self, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> None:
        checkpoint, tokenizer = open_checkpoint(files.folder, files.weights), load_tokenizer(files.folder)
        check_checkpoint(checkpoint, files.folder)
        shape, natural = checkpoint.config, natural_length(checkpoint.config.rope.settings, options.rope_scale)
        context = options.max_seq_len or natural
        warn_if_unscaled(context, natural, scaled=bool(options.rope_scale or options.rope_alpha))
        tables = rope_tables(
            shape.rope.settings, shape.attention.head_dim, context, options, files.folder / "config.json"
        )

        tokenizers, cards = adapter_tokenizers(loras, tokenizer), extensions.cards_in_use(options, device)
        library = import_library(cards)
        config = library_config(library, shape, files.weights[0], context)
        config.use_flash_attn_2 = has_flash_attn(cards) and shape.attention.head_dim % 8 == 0
        config.auto_map = list(options.gpu_split or [0] * device.index + [1e5])
        if not _in_use.acquire(blocking=False):
            raise ModelError("exllama holds one model in a process: close the other one first")
        try:
            self._model = model = library.ExLlama(config)
            self._cache = library.ExLlamaCache(model)
            adapters = loras.load(lambda path: LibraryAdapter(path, checkpoint.shapes, config.device_map.map, {}, {}))
            self._adapters = list(adapters.values())
        except BaseException as error:
            library.cuda_ext.exllama_ext.cleanup()
            _in_use.release()
            if isinstance(error, IndexError | RuntimeError | ValueError):
                raise ModelError(f"{files.folder} could not be loaded by exllama; check gpu_split ({error})") from None
            raise
        with torch.no_grad():
            # The library wipes the padding token's row
            model.embed_tokens.weight[0] = checkpoint.tensors.read(f"{EMBEDDING}.weight")[0]
            for held in model.sincos.values():  # it fixes the base at 10000 and knows no scaling from the config
                for target, table in zip(held, tables, strict=True):
                    target.copy_(table)
        self._active: LibraryAdapter | None = None
        self.description = f"gptq, 4 bits, with {'flash-attn' if config.use_flash_attn_2 else 'plain attention'}"
        super().__init__(tokenizer, shape.vocabulary, context, CHUNK, loras, tokenizers)

    def evaluate(self, tokens: list[int], start: int, *, every_row: bool) -> Tensor:
        self._cache.current_seq_len = start
        logits: Tensor = self._model.forward(
            torch.tensor([tokens]), self._cache, last_id_only=not every_row, lora=self._active
        )
        return logits[0]

    def select_adapter(self, index: int, scale: float) -> None:
        self._active = self._adapters[index - 1] if index else None
        if self._active:
            self._active.set_scale(scale)

    def close(self) -> None:
        self._model.free_unmanaged()
        del self._model, self._cache, self._adapters, self._active
        _in_use.release()


def check_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    shape, tensors = checkpoint.config, checkpoint.tensors
    projections = [module for module in checkpoint.shapes if module != HEAD]
    obstacles = {
        f"the {shape.architecture.name} architecture": shape.architecture.modules != Modules()
        or shape.window is not None,
        "weights other than GPTQ": not all(f"{module}.qweight" in tensors for module in projections),
        "the gptq_v2 format": checkpoint.settings.format == "gptq_v2",
        "a model in several shards": len(tensors.files) > 1,
        "a tied or quantized head": f"{HEAD}.weight" not in tensors,
        "biases": any(checkpoint.bias(module) is not None for module in checkpoint.shapes),
        f"a head size of {shape.attention.head_dim}": shape.attention.head_dim not in (64, 100, 128)
        or shape.attention.heads * shape.attention.head_dim != shape.hidden,
        "a matrix whose sides are not multiples of 32": any(  # its kernels do not check their columns
            side % 32 for module in projections for side in checkpoint.shapes[module]
        ),
    }
    for what, present in obstacles.items():
        if present:
            raise ModelError(f"{folder}: exllama cannot run {what}; {ADVICE}")
    check_gptq(tensors, checkpoint.settings, "exllama")
    checkpoint.check_indices()
    for module in projections:
        inputs, groups = checkpoint.shapes[module][0], tensors[f"{module}.scales"].shape[0]
        if groups > 1 and inputs % (32 * groups):
            raise tensors.fault(f"{module}.scales", f"has a short last group, which exllama cannot read; {ADVICE}")


def import_library(cards: Sequence[torch.device] = ()) -> Any:
    """The library compiles its extension whenever it is imported, so it is handed the finished one instead."""
    extensions.provide("exllama", cards)
    with mock.patch("torch.utils.cpp_extension.load", return_value=importlib.import_module("exllama_ext")):
        import exllama.model

    return exllama.model


def library_config(library: Any, shape: ModelConfig, weights: Path, context: int) -> Any:
    fields = {
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.attention.heads,
        "num_key_value_heads": shape.attention.kv_heads,
        "num_hidden_layers": shape.layers,
        "rms_norm_eps": shape.eps,
        "vocab_size": shape.vocabulary,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"), 0),
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(fields, file)
        file.flush()
        config = library.ExLlamaConfig(file.name)
    config.model_path, config.max_seq_len = str(weights), context
    # The fused attention assumes one KV head for each query head, and copies heads to the cache in fours.
    config.fused_attn = shape.attention.kv_heads == shape.attention.heads and shape.attention.heads % 4 == 0
    # Its paired kernels get an empty grid for RoPE at head size 64, and a short one for an MLP of an odd number of 32s.
    # `matmul_no_half2` picks the unpaired form of every kernel, and each of the other flags sizes one kernel's grid.
    unpaired = shape.attention.head_dim == 64 or shape.inner % 64 != 0
    config.matmul_no_half2 = config.rope_no_half2 = config.silu_no_half2 = config.rmsnorm_no_half2 = unpaired
    return config
