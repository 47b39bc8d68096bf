"""Which cards a compiled CUDA library has code for. On any other, it aborts the process or silently runs no kernel."""

import mmap
import re
import struct
from pathlib import Path

import torch

_FATBIN = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00(.{8})", re.DOTALL)  # magic, version, 16, then the size
_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, the header's size, the code's size, and the architecture
_PTX = 1


def obstacle(library: Path, name: str, device: torch.device) -> str | None:
    """Why `library` cannot run on this card. Machine code serves its own generation, and PTX later ones too."""
    major, minor = torch.cuda.get_device_capability(device)
    card, targets = 10 * major + minor, _targets(library)
    if not targets or any(built <= card and (ptx or built // 10 == major) for built, ptx in targets):
        return None
    built_for = ", ".join(f"sm_{built}" for built in sorted({built for built, _ in targets}))
    return (
        f"this build of {name} is for {built_for}, and the {torch.cuda.get_device_name(device)} is sm_{card}. "
        "Build it for this card; for the image, add the card to the lists in cog.full.yaml"
    )


def _targets(library: Path) -> set[tuple[int, bool]]:
    """(architecture, whether it is PTX) of all the device code in the file."""
    targets = set()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start, size in [(found.end(), int.from_bytes(found[1], "little")) for found in _FATBIN.finditer(data)]:
            at = start
            while at + _ENTRY.size <= start + size <= len(data):
                kind, header, code, architecture = _ENTRY.unpack_from(data, at)
                if header < _ENTRY.size:  # the magic number turned up in other data
                    break
                targets.add((architecture, kind == _PTX))
                at += header + code
    return targets
