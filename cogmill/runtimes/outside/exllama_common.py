"""What both exllamas get wrong without a word, and what is done about it here.

They read only 4-bit GPTQ and misread a zero point of 0. They ignore several of PEFT's options and most kinds of RoPE.
So adapters and RoPE tables are made by our own code and handed to them, and the rest is refused.
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from cogmill.adapters.startup import StartupAdapters
from cogmill.errors import ModelError
from cogmill.formats.config.model import HEAD
from cogmill.formats.config.rope import RopeConfig
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantized import unpack
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import Tensors
from cogmill.model.layers.rope import Rope
from cogmill.options import LoadOptions
from cogmill.runtimes.outside import cuda_build
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.folder import for_adapter

CHUNK = 1024
ADVICE = "runtime='native' can, for the architectures that it knows"


def has_flash_attn(cards: Sequence[torch.device]) -> bool:
    """Whether flash-attn is installed with code for all these cards. Its builds hold none for later ones."""
    kernels = importlib.util.find_spec("flash_attn_2_cuda")
    if kernels is None or kernels.origin is None:
        return False
    return not any(cuda_build.obstacle(Path(kernels.origin), "flash-attn", card) for card in cards)


def check_gptq(tensors: Tensors, settings: QuantizationConfig, runtime: str) -> None:
    for name in (name for name in tensors if name.endswith(".qzeros")):
        outputs = tensors[name.removesuffix("qzeros") + "scales"].shape[-1]
        if tensors[name.removesuffix("qzeros") + "qweight"].shape[-1] != outputs:
            raise tensors.fault(name, "belongs to an AWQ matrix, which is not supported")
        if tensors[name].shape[-1] * 8 != outputs:
            raise tensors.fault(name, f"is not 4-bit GPTQ, so {runtime} cannot read it; {ADVICE}")
        stored = unpack(tensors.read(name), 4)
        if (stored == (0 if settings.format == "gptq_v2" else 15)).any():
            raise tensors.fault(name, f"has a zero point of 0, which {runtime} cannot read; {ADVICE}")
        if settings.format is None and (stored == 8).all():
            raise tensors.fault(name, "is in the gptq_v2 format, but the config does not say so: set checkpoint_format")


def rope_tables(
    config: RopeConfig, size: int, context: int, options: LoadOptions, where: Path
) -> tuple[Tensor, Tensor]:
    """Sines and cosines as both libraries hold them: float16 [1, 1, context, size].

    One table serves all requests, so longrope takes its long factors throughout if the context is a long one.
    """
    if config.kind == "dynamic":
        raise ModelError(f"{where}: the exllamas cannot apply dynamic RoPE; {ADVICE}")
    rope = Rope(config, size, context, options.rope_scale, options.rope_alpha, torch.device("cpu"))
    cos_sin = rope.cos_sin(torch.arange(context), torch.full((context,), rope.frequency_set(context)))
    cos, sin = cos_sin.repeat(1, 1, 2).half().transpose(0, 1)[:, None, None]
    return sin.contiguous(), cos.contiguous()


def adapter_tokenizers(loras: StartupAdapters, base: Tokenizer) -> dict[str, Tokenizer]:
    return loras.load(lambda path: for_adapter(base, path if path.is_dir() else path.parent))


class LibraryAdapter:
    """An adapter's matrices as both libraries want them: a is [K, r] and b is [r, N], in float16."""

    lm_head = embed_tokens = None  # exllamav2 asks for these

    def __init__(
        self,
        path: Path,
        matrices: dict[str, tuple[int, int]],
        device_of: Callable[[str], str],
        input_orders: Mapping[str, Tensor],
        output_orders: Mapping[str, Tensor],
    ) -> None:
        """The orders are those in which the library has put a module's inputs or outputs."""
        adapter = Adapter(path, matrices, {})
        self.tensors: dict[str, Tensor] = {}  # under exllama's names
        self._unscaled: dict[str, Tensor] = {}
        self._scale = 1.0
        for module, keys in adapter.keys.items():
            pair = adapter.pair(module)
            if pair is None or module == HEAD or module not in matrices or keys.keys() != {"a", "b"}:
                name = next((name for role, name in keys.items() if role not in ("a", "b")), next(iter(keys.values())))
                raise adapter.tensors.fault(
                    name, f"is more than plain LoRA on a projection, all that the exllamas apply; {ADVICE}"
                )
            a, b = pair.a[:, input_orders.get(module, slice(None))], pair.b[output_orders.get(module, slice(None))]
            self._unscaled[f"{module}.lora_B.weight"] = b.T
            for half, tensor in (("A", a), ("B", b)):
                self.tensors[f"{module}.lora_{half}.weight"] = tensor.T.contiguous().to(
                    device_of(module), torch.float16
                )

    def set_scale(self, scale: float) -> None:
        """In place, because exllamav2's extension keeps the addresses."""
        if scale != self._scale:
            self._scale = scale
            for name, b in self._unscaled.items():
                self.tensors[name].copy_(b * scale)
