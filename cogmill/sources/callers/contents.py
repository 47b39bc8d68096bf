"""Which of a caller's files are kept, and what is checked before the loader sees them."""

import json
from collections.abc import Callable, Collection
from itertools import accumulate
from pathlib import Path

import numpy as np

from cogmill.errors import ModelError
from cogmill.formats.files import first_bytes, kind_of, read_json
from cogmill.formats.peft.adapter import WEIGHT_FILES
from cogmill.sources import side_files
from cogmill.sources.callers import caps, pickle_index
from cogmill.sources.callers.pickle_index import WIDTHS, StoredTensor
from cogmill.workers.pool import WorkerError, call_once

CONFIG = "adapter_config.json"


def wanted(names: Collection[str], source: str) -> dict[str, int]:
    """The files that make the adapter, with the most bytes that each may have. The config is first.

    A tokenizer is not among them: its rules would run in this process, and can blow one letter up without bound.
    """
    weights = next((name for name in WEIGHT_FILES if name in names), None)
    if CONFIG not in names or weights is None:
        raise ModelError(f"{source} is not an adapter: it should hold {CONFIG}, and {' or '.join(WEIGHT_FILES)}")
    limits = dict.fromkeys((CONFIG, *side_files.CHAT), caps.TEXT_BYTES) | {weights: caps.UNPACKED_BYTES}
    return {name: limit for name, limit in limits.items() if name in names}


def check_rank(folder: Path) -> None:
    """The loader holds every tensor's shape to the config's ranks, and refuses a rank that is no number."""
    config = read_json(folder / CONFIG)
    pattern = config.get("rank_pattern")
    for rank in (config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())):
        if isinstance(rank, int) and rank > caps.RANK:
            raise ModelError(f"{folder / CONFIG} gives a rank of {min(rank, 2**63):,}; the limit is {caps.RANK}")


def make_safetensors(folder: Path, reserve: Callable[[int], None]) -> None:
    """Leaves the weights as safetensors, so that no caller's pickle is ever loaded in this process."""
    file = next(folder / name for name in WEIGHT_FILES if (folder / name).exists())
    if (kind := kind_of(file)) == "safetensors":
        caps.check(
            int.from_bytes(first_bytes(file)[:8], "little"), caps.TENSOR_LIST_BYTES, "bytes in its header", str(file)
        )
        return
    if kind != "pickle":
        raise ModelError(f"{file} is a {kind.upper()} file, and should be a safetensors or PyTorch file")
    tensors = _stored_tensors(file)
    ends = list(accumulate((one.size for one in tensors.values()), initial=0))
    caps.check(ends[-1], caps.UNPACKED_BYTES, "bytes of tensors", str(file))
    entries = {
        name: {"dtype": one.dtype, "shape": one.shape, "data_offsets": ends[n : n + 2]}
        for n, (name, one) in enumerate(tensors.items())
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    reserve(8 + len(header) + ends[-1])
    stored = np.memmap(file, np.uint8, "r")
    file.unlink()  # the new file may have its name
    with (folder / WEIGHT_FILES[0]).open("wb") as out:
        out.write(len(header).to_bytes(8, "little") + header)
        for one in tensors.values():
            tensor = np.ndarray(one.shape, f"u{WIDTHS[one.dtype]}", stored, one.start, one.strides)
            out.write(np.ascontiguousarray(tensor).data)


def _stored_tensors(file: Path) -> dict[str, StoredTensor]:
    """Widest first, which keeps each one aligned."""
    seconds, mebibytes = caps.PICKLE_SECONDS, caps.PICKLE_MEBIBYTES
    try:
        text = call_once(pickle_index.index_json, str(file), mebibytes=mebibytes, cpu_seconds=seconds)
    except WorkerError:
        message = f"{file} could not be read within the limits of {seconds} s of CPU and {mebibytes} MiB of memory"
        raise ModelError(message) from None
    caps.check(len(text), caps.TENSOR_LIST_BYTES, "bytes in its list of tensors", str(file))
    if isinstance(index := json.loads(text), str):
        raise ModelError(f"{file} {index}")
    tensors = {name: StoredTensor(*fields) for name, fields in index.items()}
    return dict(sorted(tensors.items(), key=lambda item: -WIDTHS[item[1].dtype]))
