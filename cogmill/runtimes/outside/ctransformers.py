"""GGML files through ctransformers."""

import ctypes
import logging
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import ctransformers as lib
import torch
from torch import Tensor

from cogmill import hardware
from cogmill.adapters.startup import StartupAdapters
from cogmill.errors import EngineError, InputError, ModelError
from cogmill.formats import ggml
from cogmill.formats.files import read_json
from cogmill.model.layers.rope import warn_if_unscaled
from cogmill.options import LoadOptions
from cogmill.runtimes.outside.serial import SerialRuntime, borrowed_logits
from cogmill.sources.locate import ModelFiles
from cogmill.text.tokenizers.base import NO_MARKERS, Tokenizer
from cogmill.text.tokenizers.folder import has_tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_CHUNK = 64
_GPU_TYPES = ("llama", "falcon", "mpt", "starcoder")
_LEARNED_POSITIONS = ("gpt2", "starcoder")  # their context cannot grow, and naming one misreads the file
_TRIAL = "import sys, ctransformers as c; c.LLM(sys.argv[1], sys.argv[2], lib=sys.argv[3]).eval([0], threads=1)"


class CTransformersRuntime(SerialRuntime):
    def __init__(self, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> None:
        path = files.weights[0]
        kind = ggml.model_type(path, options.model_type)
        layers = _gpu_layers(kind, options, device)
        _try_in_another_process(path, kind)
        # Llama and Falcon files do not record their context, and the library would take 512.
        declared = read_json(files.folder / "config.json", optional=True).get("max_position_embeddings")
        natural = (declared if isinstance(declared, int) else 2048) if kind in ("llama", "falcon") else -1
        asked = -1 if kind in _LEARNED_POSITIONS else options.max_seq_len or natural
        config = lib.Config(context_length=asked, gpu_layers=layers)
        self._model: Any = lib.LLM(str(path), kind, config=config, lib=None if layers else _cpu_library())
        context = options.max_seq_len or self._model.context_length
        if context > self._model.context_length:
            raise InputError(f"max_seq_len={context} is past this model's {self._model.context_length}", "max_seq_len")
        warn_if_unscaled(context, natural, scaled=natural < 0)

        self._threads, self._vocabulary = options.threads or hardware.cpu_threads(), self._model.vocab_size
        tokenizer = load_tokenizer(files.folder) if has_tokenizer(files.folder) else GgmlTokenizer(self._model, kind)
        self.description = f"GGML, {kind}, " + (f"gpu_layers={layers}" if layers else "on the CPU")
        super().__init__(tokenizer, self._vocabulary, context, _CHUNK, loras, {})

    def evaluate(self, tokens: list[int], start: int, *, every_row: bool) -> Tensor:
        if every_row:  # the library keeps the last row's logits only
            rows = [self.evaluate([token], start + n, every_row=False).clone() for n, token in enumerate(tokens)]
            return torch.cat(rows)
        model, ids = self._model, (ctypes.c_int * len(tokens))(*tokens)
        if not model.ctransformers_llm_batch_eval(ids, len(tokens), start, _CHUNK, self._threads):
            raise RuntimeError("ctransformers could not evaluate the tokens")
        rows = model.ctransformers_llm_logits_size() // self._vocabulary
        return borrowed_logits(model.ctransformers_llm_logits_data(), rows, self._vocabulary)[-1:]

    def select_adapter(self, index: int, scale: float) -> None:
        raise AssertionError("this runtime loads no adapters")

    def close(self) -> None:
        self._model = None
        if isinstance(tokenizer := self.served[None].tokenizer, GgmlTokenizer):
            tokenizer.model = None


class GgmlTokenizer(Tokenizer):
    def __init__(self, model: Any, kind: str) -> None:
        self.model = model
        tokens = range(model.vocab_size)
        self.pieces = [model.detokenize([token], decode=False) for token in tokens]
        self.end_ids = frozenset(token for token in tokens if model.is_eos_token(token))
        self.adds_space, self.bos_id = kind == "llama", model.bos_token_id if kind == "llama" else None
        if kind == "llama":  # the file holds these without their spellings
            self.pieces[:3] = b"<unk>", b"<s>", b"</s>"
        named = (0, 1, 2) if kind == "llama" else self.end_ids
        self.special = {self.pieces[token].decode(errors="replace"): token for token in named}
        self.added, self.template_tokens = {}, {}

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[str] = NO_MARKERS) -> list[int]:
        ids: list[int] = []
        for part in parts:
            space = " " if self.adds_space and not ids else ""  # even before a space, as sentencepiece does
            ids += [part] if isinstance(part, int) else self._encode(space + part)
        return ids

    def _encode(self, text: str) -> list[int]:
        if (model := self.model) is None:
            raise EngineError("the model was closed")
        data = text.encode()
        buffer = (ctypes.c_int * (len(data) + 1))()  # `model.tokenize` sizes this by characters, and overflows
        ids = list(buffer[: model.ctransformers_llm_tokenize(data, False, buffer)])
        if (kept := b"".join(map(self.piece, ids))) != data:  # the library drops what it cannot encode
            same = next((n for n, (a, b) in enumerate(zip(kept, data, strict=False)) if a != b), len(kept))
            at = len(data[:same].decode(errors="ignore"))
            raise InputError(
                f"ctransformers cannot encode {text[at : at + 1]!r}; put the model's tokenizer.json beside its file",
                "prompt",
            )
        return ids


def _gpu_layers(kind: str, options: LoadOptions, device: torch.device) -> int:
    if options.gpu_layers == 0 or (options.gpu_layers is None and device.type != "cuda"):
        return 0
    obstacle = _gpu_obstacle(kind, device)
    if obstacle is None:
        return options.gpu_layers or 1000
    if options.gpu_layers or options.device != "auto":
        raise InputError(f"gpu_layers={options.gpu_layers or 'all'} cannot be had: {obstacle}", "gpu_layers")
    log.warning("Running on the CPU: %s", obstacle)
    return 0


def _gpu_obstacle(kind: str, device: torch.device) -> str | None:
    if device != torch.device("cuda", 0):
        return f"ctransformers offloads to cuda:0, and the device is {device}"
    if kind not in _GPU_TYPES:
        return f"ctransformers offloads only {', '.join(_GPU_TYPES)}"
    try:
        lib.llm.load_library(gpu=True)
    except OSError:
        return "ctransformers needs CUDA 12's libraries: pip install 'ctransformers[cuda]'"
    return None


@cache
def _cpu_library() -> str:
    return str(lib.llm.find_library())  # it takes seconds to ask the processor


def _try_in_another_process(path: Path, kind: str) -> None:
    """On a damaged file or the wrong type, the library aborts the process that it is in."""
    trial = subprocess.run(
        [sys.executable, "-P", "-c", _TRIAL, path, kind, _cpu_library()], capture_output=True, check=False
    )
    if trial.returncode:
        lines = trial.stderr.decode(errors="replace").splitlines() or [f"exit status {trial.returncode}"]
        raise ModelError(f"{path} is damaged, or is not of model_type={kind!r}: {lines[0][:300]}")
