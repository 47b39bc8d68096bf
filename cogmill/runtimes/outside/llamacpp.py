"""GGUF files through llama-cpp-python, by its bindings to llama.cpp's C API."""

import ctypes
import logging
import os
import re
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import llama_cpp as lib
import torch
from torch import Tensor

from cogmill import hardware
from cogmill.adapters.startup import StartupAdapters
from cogmill.errors import InputError, ModelError
from cogmill.formats import gguf
from cogmill.model.layers.rope import ntk_base, warn_if_unscaled
from cogmill.options import LoadOptions
from cogmill.runtimes.outside import cuda_build
from cogmill.runtimes.outside.serial import SerialRuntime, borrowed_logits
from cogmill.sources.locate import ModelFiles
from cogmill.text.tokenizers.base import NO_MARKERS, Tokenizer, any_of, replaced, sentencepiece_bytes

log = logging.getLogger(__name__)

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_LONER = "\U0010fffd"  # a character that joins no other in a token
_errors: deque[str] = deque(maxlen=3)


def _on_log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


_log_callback = lib.llama_log_callback(_on_log)


class LlamaCppRuntime(SerialRuntime):
    def __init__(self, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> None:
        path, header = files.weights[0], gguf.read_model(files.weights)
        loras.load(lambda adapter: gguf.check_adapter(adapter, header))
        lib.llama_log_set(_log_callback, None)
        lib.llama_backend_init()
        layers = _gpu_layers(options, device)
        chunk = 512 if layers else 64  # a CPU gains little from more rows, and shorter chunks are reused more often
        with ExitStack() as stack:
            params = lib.llama_model_default_params()
            params.n_gpu_layers = layers
            if options.device.startswith("cuda:"):
                params.split_mode, params.main_gpu = lib.LLAMA_SPLIT_MODE_NONE, device.index
            model = _required(lib.llama_model_load_from_file(os.fsencode(path), params), path)
            stack.callback(lib.llama_model_free, model)  # which frees its adapters too
            handles = loras.load(lambda file: _required(lib.llama_adapter_lora_init(model, os.fsencode(file)), file))
            self._adapters = list(handles.values())
            params = _context_params(header, options, chunk, on_gpu=bool(layers))
            self._context, length = _largest_context(model, params, header, options, path, on_gpu=bool(layers))
            stack.callback(lib.llama_free, self._context)
            self._batch = lib.llama_batch_init(chunk, 0, 1)
            stack.callback(lib.llama_batch_free, self._batch)
            tokenizer = LlamaCppTokenizer(path, header)
            self._resources = stack.pop_all()
        self._vocabulary = len(tokenizer.pieces)
        self.description = f"GGUF, {header.architecture}, " + (f"gpu_layers={layers}" if layers else "on the CPU")
        own = loras.load(lambda file: tokenizer.with_template(gguf.read_header(file).chat_template))
        super().__init__(tokenizer, self._vocabulary, length, chunk, loras, own)

    def evaluate(self, tokens: list[int], start: int, *, every_row: bool) -> Tensor:
        batch, count = self._batch, len(tokens)
        batch.n_tokens = count
        for n, token in enumerate(tokens):
            batch.token[n], batch.pos[n], batch.n_seq_id[n], batch.seq_id[n][0] = token, start + n, 1, 0
            batch.logits[n] = every_row or n == count - 1
        if status := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {'; '.join(_errors)}")
        return borrowed_logits(lib.llama_get_logits(self._context), count if every_row else 1, self._vocabulary)

    def select_adapter(self, index: int, scale: float) -> None:
        chosen = self._adapters[index - 1 : index] if index else []
        handles, scales = (lib.llama_adapter_lora_p_ctypes * len(chosen))(*chosen), (ctypes.c_float * 1)(scale)
        if status := lib.llama_set_adapters_lora(self._context, handles, len(chosen), scales):
            raise RuntimeError(f"llama_set_adapters_lora returned {status}")

    def rewind(self, length: int) -> int:
        memory = lib.llama_get_memory(self._context)
        if length and lib.llama_memory_seq_rm(memory, 0, length, -1):  # a recurrent model cannot
            return length
        lib.llama_memory_clear(memory, False)
        return 0

    def close(self) -> None:
        self._resources.close()


class LlamaCppTokenizer(Tokenizer):
    def __init__(self, path: Path, header: gguf.GgufHeader) -> None:
        """Loads the vocabulary apart from the weights, so that a thread may still encode while those are freed."""
        params = lib.llama_model_default_params()
        params.vocab_only = True
        model = _required(lib.llama_model_load_from_file(os.fsencode(path), params), path)
        weakref.finalize(self, lib.llama_model_free, model)
        self._vocab = vocab = lib.llama_model_get_vocab(model)
        tokens, buffer = range(lib.llama_vocab_n_tokens(vocab)), ctypes.create_string_buffer(4096)
        sizes = (lib.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True) for token in tokens)
        self.pieces = [ctypes.string_at(buffer, max(size, 0)) for size in sizes]
        attributes = [lib.llama_vocab_get_attr(vocab, token) for token in tokens]

        def having(kinds: int) -> dict[str, int]:
            return {self._spelling(n): n for n in tokens if attributes[n] & kinds}

        self.special = having(lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN)
        self.added = {s: n for s, n in having(lib.LLAMA_TOKEN_ATTR_USER_DEFINED).items() if s not in self.special}
        self.stripping = tuple(having(lib.LLAMA_TOKEN_ATTR_LSTRIP | lib.LLAMA_TOKEN_ATTR_RSTRIP))
        if lib.llama_vocab_type(vocab) == lib.LLAMA_VOCAB_TYPE_SPM:  # llama.cpp leaves the U+2581 in these
            for spelling, n in self.added.items():
                self.pieces[n] = sentencepiece_bytes(spelling)
        bos, eos = lib.llama_vocab_bos(vocab), lib.llama_vocab_eos(vocab)
        self.end_ids = frozenset(token for token in tokens if lib.llama_vocab_is_eog(vocab, token))
        declared = [header.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eot", "eom")]
        self.guessed_end_ids = self.end_ids - {eos, *declared}
        self.bos_id = bos if bos >= 0 and lib.llama_vocab_get_add_bos(vocab) else None
        self.template_tokens = {key: self._spelling(n) for key, n in (("bos_token", bos), ("eos_token", eos)) if n >= 0}
        self.chat_template, self.tool_template = header.chat_template, header.tool_template
        self.adds_space = b"".join(map(self.piece, self._encode("a", special=False))) == b" a"

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[str] = NO_MARKERS) -> list[int]:
        if not markers and not any(isinstance(part, str) and self.special_pattern.search(part) for part in parts):
            return self._encode("".join(p if isinstance(p, str) else self._spelling(p) for p in parts), special=True)
        starts = re.compile(f"(?={any_of(markers).pattern})")
        return [n for part in parts for n in (self._plain(part, markers, starts) if isinstance(part, str) else [part])]

    def _plain(self, text: str, markers: frozenset[str], starts: re.Pattern[str]) -> list[int]:
        """llama.cpp always matches a user-defined token, so the text is cut inside each marker."""
        cuts = [*(match.start() + 1 for match in starts.finditer(text)), len(text)]
        ids = self._encode(text[: cuts[0]], special=False)
        ids += [n for start, stop in pairwise(cuts) for n in self._continued(text[start:stop])]
        return replaced(ids, self._spelt_out(ids, text, markers, self._continued))

    def _continued(self, text: str) -> list[int]:
        """Without the space that a text gets at its start."""
        lead = _LONER * self.adds_space
        return self._encode(lead + text, special=False)[len(self._encode(lead, special=False)) :]

    def _encode(self, text: str, *, special: bool) -> list[int]:
        data = text.encode()
        ids = (lib.llama_token * (4 * len(data) + 4))()  # a space can become the three bytes of U+2581
        return list(ids[: lib.llama_tokenize(self._vocab, data, len(data), ids, len(ids), False, special)])

    def _spelling(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")


def _required(handle: Any, path: Path) -> Any:
    reasons = "; ".join(_errors)
    _errors.clear()
    if not handle:
        raise ModelError(f"{path} could not be loaded by llama.cpp: {reasons or 'it gave no reason'}")
    return handle


def _gpu_layers(options: LoadOptions, device: torch.device) -> int:
    """-1 stands for all of them."""
    able = options.device != "cpu" and lib.llama_supports_gpu_offload()
    if able and options.gpu_layers != 0 and device.type == "cuda":
        for library in Path(lib.llama_cpp._base_path).glob("libggml-cuda.so"):
            if reason := cuda_build.obstacle(library, "llama.cpp", device):
                raise ModelError(f"{reason}. With gpu_layers=0 it runs on the CPU")
    if options.gpu_layers == 0 or able:
        return -1 if options.gpu_layers is None else options.gpu_layers
    rebuild = 'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python'
    if options.gpu_layers or options.device.startswith("cuda"):
        reason = "device='cpu'" if options.device == "cpu" else f"llama.cpp sees no GPU. For CUDA, run: {rebuild}"
        raise InputError(f"gpu_layers={options.gpu_layers or 'all'} cannot be had: {reason}", "gpu_layers")
    if device.type == "cuda":
        log.warning("llama-cpp-python was built for the CPU alone. For CUDA, run: %s", rebuild)
    return 0


def _context_params(header: gguf.GgufHeader, options: LoadOptions, chunk: int, *, on_gpu: bool) -> Any:
    params = lib.llama_context_default_params()
    params.n_batch = params.n_ubatch = chunk
    params.n_threads = params.n_threads_batch = options.threads or hardware.cpu_threads()
    params.offload_kqv = params.op_offload = on_gpu
    if options.rope_scale:
        if (kind := header.setting("rope.scaling.type")) not in (None, "none", "linear"):
            raise InputError(
                f"rope_scale={options.rope_scale} cannot be added to this file's {kind} RoPE", "rope_scale"
            )
        params.rope_scaling_type, params.rope_freq_scale = lib.LLAMA_ROPE_SCALING_TYPE_LINEAR, 1 / options.rope_scale
    if options.rope_alpha:
        size = header.number("rope.dimension_count") or header.head_size
        params.rope_freq_base = ntk_base(header.setting("rope.freq_base") or 10000, options.rope_alpha, size)
    return params


def _largest_context(
    model: Any, params: Any, header: gguf.GgufHeader, options: LoadOptions, path: Path, *, on_gpu: bool
) -> tuple[Any, int]:
    natural = max(2, int(lib.llama_model_n_ctx_train(model) * (options.rope_scale or 1)))
    # Host memory is granted before it is touched, so only a GPU says no in time.
    fit = 2**31 if on_gpu else hardware.free_memory(torch.device("cpu")) // 2 // header.bytes_per_token
    if (options.max_seq_len or 0) > fit:
        raise InputError(f"max_seq_len={options.max_seq_len} does not fit in memory; {fit} tokens do", "max_seq_len")
    params.n_ctx = options.max_seq_len or min(natural, fit)
    while not (context := lib.llama_init_from_model(model, params)) and not options.max_seq_len and params.n_ctx > 1024:
        params.n_ctx //= 2
    _required(context, path)
    if params.n_ctx < natural and not options.max_seq_len:
        log.warning("The context is %d tokens, not the model's %d: there is no memory for more", params.n_ctx, natural)
    warn_if_unscaled(params.n_ctx, natural, scaled=bool(options.rope_scale or options.rope_alpha))
    return context, params.n_ctx
