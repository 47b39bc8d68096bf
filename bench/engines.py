"""cogmill and its peers behind one interface.

cogmill runs through its public API with the default sampler and makes text. The peers run a bare forward pass with a
greedy pick or none, so no sampler or tokenizer counts against them.
"""

import importlib.util
import logging
import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cogmill import LLM, ModelError, hardware
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.quantized import dense
from cogmill.runtimes.outside import exllama
from cogmill.sources.locate import ModelFiles

CONTEXT = 4096


@dataclass(frozen=True)
class Subject:
    label: str
    files: ModelFiles
    device: str
    loras: Mapping[str, Path] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return (self.files.weights[0] if len(self.files.weights) == 1 else self.files.folder).absolute()

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files.weights)


def prompt(length: int) -> list[int]:
    """New each time, so that no prefix cache helps."""
    return [random.randrange(3, 500) for _ in range(length)]


def known_prompt(length: int, stream: int) -> list[int]:
    """The same each time, for a prompt that is not timed and may as well come from a cache."""
    return random.Random(stream).choices(range(3, 500), k=length)


class Engine(ABC):
    most_streams, takes_lora = 32, False

    @abstractmethod
    def __init__(self, subject: Subject) -> None: ...

    @abstractmethod
    def logits(self, ids: list[int]) -> Tensor: ...

    @abstractmethod
    def decode(self, streams: int, context: int, steps: int, lora: str | None) -> float:
        """Tokens a second over all the streams, after their prompts."""

    @abstractmethod
    def first_token(self, length: int) -> None: ...


class Cogmill(Engine):
    takes_lora = True

    def __init__(self, subject: Subject, **options: Any) -> None:
        """Drafts are off unless asked for, since random weights repeat themselves."""
        options = {"max_seq_len": CONTEXT + 256, "speculation": "off", **options}
        self.llm = LLM(subject.path, loras=subject.loras, device=subject.device, **options)
        self.most_streams = self.llm.max_batch

    def logits(self, ids: list[int]) -> Tensor:
        return self.llm.logits(ids)

    def decode(self, streams: int, context: int, steps: int, lora: str | None) -> float:
        settings = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1, "lora": lora}
        running = [self.llm.stream(known_prompt(context, n), **settings) for n in range(streams)]
        while not running[-1].completion_tokens:
            running[-1].read(1)
        for stream in running:
            stream.read()
        started, before = time.perf_counter(), sum(stream.completion_tokens for stream in running)
        total = sum(stream.result().completion_tokens for stream in running)
        return (total - before) / (time.perf_counter() - started)

    def first_token(self, length: int) -> None:
        self.llm.generate(prompt(length), max_new_tokens=1)


class _Forward(Engine):
    @abstractmethod
    def start(self, streams: int) -> None:
        """Begin with an empty cache."""

    @abstractmethod
    def forward(self, ids: Tensor, lora: str | None = None) -> Tensor:
        """The logits [streams, vocabulary] after the last of `ids`."""

    def logits(self, ids: list[int]) -> Tensor:
        self.start(1)  # a token at a time: without flash-attn, exllamav2 applies no causal mask to a prompt
        return torch.cat([self.forward(torch.tensor([[token]])).float().cpu() for token in ids])

    def decode(self, streams: int, context: int, steps: int, lora: str | None) -> float:
        self.start(streams)
        tokens = (
            self.forward(torch.tensor([prompt(context) for _ in range(streams)]), lora).argmax(1, keepdim=True).cpu()
        )
        started = time.perf_counter()
        for _ in range(steps):
            tokens = self.forward(tokens, lora).argmax(1, keepdim=True).cpu()
        return streams * steps / (time.perf_counter() - started)

    def first_token(self, length: int) -> None:
        self.start(1)
        self.forward(torch.tensor([prompt(length)])).argmax().item()


def in_transformers(folder: Path, files: Sequence[Path], dtype: torch.dtype) -> Any:
    """The model, on the dequantized weights."""
    import transformers

    checkpoint, config = (
        open_checkpoint(folder, files),
        transformers.AutoConfig.from_pretrained(folder).get_text_config(),
    )
    vars(config).pop("quantization_config", None)
    weights = {
        name: checkpoint.tensors.read(name) for name in checkpoint.tensors if name.endswith((".weight", ".bias"))
    }
    weights |= {f"{name}.weight": dense(checkpoint.matrix(name, torch.device("cpu"))) for name in checkpoint.outlines}
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype).eval()


class Transformers(_Forward):
    """In bfloat16, on the dequantized weights."""

    def __init__(self, subject: Subject) -> None:
        self._model = in_transformers(subject.files.folder, subject.files.weights, torch.bfloat16)
        self._device = self._model.to(subject.device).device

    def start(self, streams: int) -> None:
        self._cache = None

    def forward(self, ids: Tensor, lora: str | None = None) -> Tensor:
        out = self._model(ids.to(self._device), past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = out.past_key_values
        logits: Tensor = out.logits[:, -1]
        return logits


class _ExLlamas(_Forward):
    takes_lora = True

    def __init__(self, subject: Subject) -> None:
        self._caches: dict[int, Any] = {}

    @abstractmethod
    def new_cache(self, streams: int, length: int) -> Any: ...

    def start(self, streams: int) -> None:
        if streams not in self._caches:
            self._caches.clear()
            self._caches[streams] = self.new_cache(streams, CONTEXT if streams == 1 else 512)
        self._cache = self._caches[streams]
        self._cache.current_seq_len = 0


class ExLlamaV2(_ExLlamas):
    def __init__(self, subject: Subject) -> None:
        import exllamav2

        super().__init__(subject)
        config = exllamav2.ExLlamaV2Config(str(subject.files.folder))
        config.max_seq_len = config.max_input_len = CONTEXT
        config.max_attention_size, config.max_batch_size, config.max_output_len = CONTEXT**2, 32, 16
        self._library, self._model = exllamav2, exllamav2.ExLlamaV2(config)
        self._model.load()
        read = exllamav2.ExLlamaV2Lora.from_directory
        self._loras = {name: [read(self._model, str(path))] for name, path in subject.loras.items()}

    def new_cache(self, streams: int, length: int) -> Any:
        return self._library.ExLlamaV2Cache(self._model, batch_size=streams, max_seq_len=length)

    def forward(self, ids: Tensor, lora: str | None = None) -> Tensor:
        logits: Tensor = self._model.forward(ids, self._cache, last_id_only=True, loras=lora and self._loras[lora])
        return logits[:, -1, : self._model.config.vocab_size]


class ExLlama(_ExLlamas):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        checkpoint, self._library = (
            open_checkpoint(subject.files.folder, subject.files.weights),
            exllama.import_library(),
        )
        exllama.check_checkpoint(checkpoint, subject.files.folder)
        config = exllama.library_config(self._library, checkpoint.config, subject.files.weights[0], CONTEXT)
        config.max_input_len, config.rotary_embedding_base = CONTEXT, checkpoint.config.rope.settings.rope_theta
        self._model, self._loras = self._library.ExLlama(config), {}
        for lora, folder in subject.loras.items():
            files = (str(folder / name) for name in ("adapter_config.json", "adapter_model.safetensors"))
            self._loras[lora] = importlib.import_module("exllama.lora").ExLlamaLora(self._model, *files)

    def new_cache(self, streams: int, length: int) -> Any:
        return self._library.ExLlamaCache(self._model, batch_size=streams, max_seq_len=length)

    def forward(self, ids: Tensor, lora: str | None = None) -> Tensor:
        logits: Tensor = self._model.forward(ids, self._cache, lora=lora and self._loras[lora], output_device="cuda:0")
        return logits[:, -1]


class LlamaCpp(Engine):
    """Bare calls of `llama_decode`, with a batch for several streams. Its settings are the defaults."""

    def __init__(self, subject: Subject) -> None:
        import llama_cpp

        self._library, settings = llama_cpp, llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0 if subject.device == "cpu" else -1
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(subject.path), settings)
        if not self._model:
            raise ModelError("it cannot load the file")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)
        self._streams, self._context, self._cached = 0, None, 0

    def logits(self, ids: list[int]) -> Tensor:
        self._start(1)
        self._run([(0, position, token) for position, token in enumerate(ids)], len(ids))
        logits = self._library.llama_get_logits(self._context)
        return torch.tensor(np.ctypeslib.as_array(logits, (len(ids), self._vocabulary)))

    def decode(self, streams: int, context: int, steps: int, lora: str | None) -> float:
        if not self._back_to(streams, context):
            self._start(streams)
            for stream in range(streams):
                self._run([(stream, *each) for each in enumerate(known_prompt(context, stream))], 1)
            self._cached = context
        started = time.perf_counter()
        for position in range(context, context + steps):
            self._run([(stream, position, token) for stream, token in enumerate(prompt(streams))], streams)
        return streams * steps / (time.perf_counter() - started)

    def first_token(self, length: int) -> None:
        self._start(1)
        self._run([(0, *each) for each in enumerate(prompt(length))], 1)

    def _start(self, streams: int) -> None:
        """Begin with an empty cache."""
        library = self._library
        if streams != self._streams:
            library.llama_free(self._context)
            settings = library.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = CONTEXT if streams == 1 else 256 * streams, streams
            settings.n_threads = settings.n_threads_batch = hardware.cpu_threads()
            settings.n_batch = CONTEXT
            self._streams, self._context = streams, library.llama_init_from_model(self._model, settings)
        library.llama_memory_clear(library.llama_get_memory(self._context), False)
        self._cached = 0

    def _back_to(self, streams: int, context: int) -> bool:
        """Keep the prompts of the last decode, if they are the same. A recurrent model cannot go back."""
        if (streams, context) != (self._streams, self._cached):
            return False
        return bool(self._library.llama_memory_seq_rm(self._library.llama_get_memory(self._context), -1, context, -1))

    def _run(self, rows: Sequence[tuple[int, int, int]], outputs: int) -> None:
        """Each row is a stream, a position and a token. The last `outputs` rows get logits."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for n, (stream, position, token) in enumerate(rows):
            batch.token[n], batch.pos[n], batch.logits[n] = token, position, n >= len(rows) - outputs
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, stream
        if status := self._library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        self._library.llama_synchronize(self._context)


PEERS: dict[str, tuple[type[Engine], str]] = {  # the class, and the package that it needs
    "exllamav2": (ExLlamaV2, "exllamav2"),
    "exllama": (ExLlama, "exllama"),
    "transformers": (Transformers, "transformers"),
    "llama-cpp-python": (LlamaCpp, "llama_cpp"),
}


def peers_for(subject: Subject) -> list[str]:
    if subject.files.kind == "gguf":
        return ["llama-cpp-python"]
    if subject.device == "cpu":
        return ["transformers"]
    checkpoint = open_checkpoint(subject.files.folder, subject.files.weights)
    able = {"gptq": ["exllamav2", "exllama"], "exl2": ["exllamav2"], "plain": ["exllamav2"]}
    return [] if checkpoint.config.mixture else able.get(checkpoint.layout, [])
