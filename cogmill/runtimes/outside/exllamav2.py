"""GPTQ and EXL2 through exllamav2, for the architectures that `native` lacks."""

import contextlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cogmill.adapters.startup import StartupAdapters
from cogmill.errors import CogmillError, InputError, ModelError
from cogmill.formats.config.model import HEAD
from cogmill.formats.config.rope import read_rope
from cogmill.formats.quantizers import exl2, layout_of, title
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors
from cogmill.model.layers.rope import natural_length, warn_if_unscaled
from cogmill.options import LoadOptions
from cogmill.progress import progress
from cogmill.runtimes.outside import extensions
from cogmill.runtimes.outside.exllama_common import (
    CHUNK,
    LibraryAdapter,
    adapter_tokenizers,
    check_gptq,
    has_flash_attn,
    rope_tables,
)
from cogmill.runtimes.outside.exllamav2_config import rewritten
from cogmill.runtimes.outside.serial import SerialRuntime
from cogmill.sources.locate import ModelFiles
from cogmill.text.tokenizers.folder import load_tokenizer

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32768  # at most: the library allocates its whole cache before it knows what fits


class ExLlamaV2Runtime(SerialRuntime):
    def __init__(self, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> None:
        tensors, settings, tokenizer = (
            Tensors(files.weights),
            read_settings(files.folder),
            load_tokenizer(files.folder),
        )
        if (layout := layout_of(tensors)) not in ("exl2", "gptq", "plain"):
            raise ModelError(f"{files.folder}: exllamav2 cannot read {title(layout, settings)} weights; native can")
        check_gptq(tensors, settings, "exllamav2")
        for_library, text_config = rewritten(files.folder, settings)
        tokenizers, cards = adapter_tokenizers(loras, tokenizer), extensions.cards_in_use(options, device)
        extensions.provide("exllamav2", cards)
        self._adapters: list[LibraryAdapter] = []
        self._active: list[LibraryAdapter] | None = None

        # The library reads every safetensors file in a folder, so it is shown one with the chosen files alone.
        with tempfile.TemporaryDirectory() as staged, contextlib.redirect_stdout(sys.stderr):
            import exllamav2

            Path(staged, "config.json").write_text(json.dumps(for_library))
            for n, file in enumerate(files.weights):
                Path(staged, f"{n}.safetensors").symlink_to(file.resolve())
            try:
                config = exllamav2.ExLlamaV2Config(staged)
                config.no_flash_attn = config.no_flash_attn or not has_flash_attn(cards)
                flash, tables = _configure(config, text_config, options, files.folder / "config.json")
                if loras.files and (config.arch.lm.residual_stream_fp32 or config.arch.lm.parallel_decoder_blocks):
                    raise ModelError(f"exllamav2 cannot apply adapters to {config.architecture}")
                self._model = exllamav2.ExLlamaV2(config)
                self._load(exllamav2, options, device, files.name)
            except CogmillError:
                raise
            except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
                raise ModelError(f"{files.folder} could not be loaded by exllamav2: {error}") from None

        for index in {module.device_idx for module in self._model.modules} - {None, -1} if tables else ():
            context = self._model.get_device_context(index)
            context.sin[0], context.cos[0] = (table.to(f"cuda:{index}") for table in tables or ())
        self._adapt(tensors, loras)
        _synchronize()
        self.description = f"{layout}, {config.architecture}, with {'flash-attn' if flash else 'plain attention'}"
        super().__init__(tokenizer, config.vocab_size, config.max_seq_len, CHUNK, loras, tokenizers)

    def evaluate(self, tokens: list[int], start: int, *, every_row: bool) -> Tensor:
        self._cache.current_seq_len = start
        logits: Tensor = self._model.forward(
            torch.tensor([tokens]), self._cache, last_id_only=not every_row, loras=self._active
        )
        return logits[0].float().cpu()

    def select_adapter(self, index: int, scale: float) -> None:
        self._active = [self._adapters[index - 1]] if index else None
        if self._active:
            self._active[0].set_scale(scale)
            _synchronize()

    def close(self) -> None:
        self._model.unload()
        del self._model, self._cache, self._adapters, self._active

    def _load(self, exllamav2: Any, options: LoadOptions, device: torch.device, name: str) -> None:
        model = self._model
        split = options.gpu_split or ([0] * device.index + [1e5] if options.device.startswith("cuda:") else None)
        with progress(f"Loading {name}", len(model.modules) + 1) as advance:
            if split:
                model.load(gpu_split=list(split), callback=lambda *_: advance(1))
                self._cache = exllamav2.ExLlamaV2Cache(model)
            else:
                self._cache = exllamav2.ExLlamaV2Cache(model, lazy=True)
                model.load_autosplit(self._cache, callback=lambda *_: advance(1))

    def _adapt(self, tensors: Tensors, loras: StartupAdapters) -> None:
        """exllamav2 puts an EXL2 MLP's inner channels in `down_proj`'s order, but forgets adapters and biases."""
        model, input_orders, output_orders = self._model, {}, {}
        for block in model.modules:
            mlp = getattr(block, "mlp", block)
            if hasattr(mlp, "down_proj") and f"{mlp.down_proj.key}.q_invperm" in tensors:
                order = input_orders[mlp.down_proj.key] = exl2.read_order(tensors, mlp.down_proj.key)
                for linear in filter(None, (mlp.gate_proj, mlp.up_proj)):
                    output_orders[linear.key] = order
                    if (bias := linear.q_tensors.get("bias")) is not None:
                        with torch.inference_mode():
                            bias.copy_(bias[order.to(bias.device)])

        linears = {key: module for key, module in model.modules_dict.items() if hasattr(module, "lora_a_tensors")}
        shapes = {key: (linear.in_features, linear.out_features) for key, linear in linears.items()}
        shapes[HEAD] = (model.config.hidden_size, model.config.vocab_size)
        self._adapters += loras.load(
            lambda path: LibraryAdapter(path, shapes, lambda key: linears[key].device(), input_orders, output_orders)
        ).values()
        for adapter in self._adapters:
            for key, linear in linears.items():
                if f"{key}.lora_A.weight" in adapter.tensors:
                    linear.lora_a_tensors[adapter] = adapter.tensors[f"{key}.lora_A.weight"]
                    linear.lora_b_tensors[adapter] = adapter.tensors[f"{key}.lora_B.weight"]
        model.update_loras()


def _configure(
    config: Any, text_config: dict[str, Any], options: LoadOptions, path: Path
) -> tuple[bool, tuple[Tensor, Tensor] | None]:
    """Set the context, attention and RoPE. Returns whether flash-attn is used, and RoPE tables if it needs ours."""
    from exllamav2 import attn

    config.arch_compat_overrides(quiet=True)
    config.no_sdpa = config.no_xformers = True  # its SDPA branch applies no causal mask to a prompt
    flash = attn.has_flash_attn and not config.no_flash_attn

    size = int(config.head_dim * config.partial_rotary_factor)
    known = {"rope_theta": config.rotary_embedding_base, "max_position_embeddings": config.max_seq_len}
    rope = read_rope(text_config | known, size, path)
    natural, limit = natural_length(rope, options.rope_scale), None
    if config.arch.lm.keys["learned_pos_emb"]:
        limit = config.max_seq_len
        if options.rope_scale or options.rope_alpha:
            raise InputError(f"rope_scale and rope_alpha cannot apply to {config.architecture}, which has no RoPE")
    applies_window = config.arch.lm.swa or config.arch.lm.alternating_swa  # it ignores Mistral's, for one
    if config.sliding_window and text_config.get("use_sliding_window", True):
        if flash and applies_window:
            config.sliding_window -= 1  # it passes this on as the number of earlier tokens, one too many
        else:
            limit = config.sliding_window  # its plain attention cuts the window once for all of a prompt's rows
    context = options.max_seq_len or min(natural, limit or natural, DEFAULT_CONTEXT)
    if limit and context > limit:
        remedy = " without flash-attn" if applies_window else ""
        raise InputError(f"max_seq_len={context} is past the {limit} that exllamav2 gets right{remedy}", "max_seq_len")
    if context < natural and not options.max_seq_len:
        log.warning("The context is %d tokens, not the model's %d; see max_seq_len", context, natural)
    warn_if_unscaled(context, natural, scaled=bool(options.rope_scale or options.rope_alpha))

    config.max_seq_len, config.max_input_len = context, min(CHUNK, context)
    config.scale_pos_emb, config.scale_alpha_value = (
        options.rope_scale or config.scale_pos_emb,
        options.rope_alpha or 1.0,
    )
    if rope.kind in ("default", "linear"):
        return flash, None
    if config.arch.lm.rope_style.name != "NEOX":
        raise ModelError(f"{path}: exllamav2 cannot apply {rope.kind} RoPE to {config.architecture}")
    return flash, rope_tables(rope, size, context, options, path)


def _synchronize() -> None:
    """The library runs on streams of its own."""
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_allocated(index):
            torch.cuda.synchronize(index)
