"""The words of `tiles.py` as float16 weights."""

from itertools import accumulate, groupby

import torch
from torch import Tensor

from cogmill.formats.blocks import SUPER_BLOCK, BlockKind
from cogmill.formats.quantizers.exl2 import WIDTHS
from cogmill.kernels.tiles import PLANES, TILE, WORDS_PER_BIT, Tiles


def dequantize(tiles: Tiles) -> Tensor:
    """float16 [N, K'], with the inputs permuted."""
    count, blocks = len(tiles.scales), tiles.blocks
    if tiles.kind is not None:
        return block_rows(tiles, torch.arange(tiles.columns, device=tiles.words.device))
    if tiles.runs is None or tiles.steps is None:
        fields = tiles.scales[..., None].view(torch.float16).transpose(1, 2).flatten(0, 1)  # [N, units, 2]
        scales, zeros = fields[..., :1], fields[..., 1:]
        if tiles.paired:
            scales, zeros = fields.flatten(1)[..., None], fields.new_full((), 2 ** (tiles.bits - 1))
        words = tiles.words.view(count, -1)
        codes = _unpack_fp8(words) if tiles.fp8 else _unpack_run(words, tiles.bits)
        return ((codes.view(count * TILE, scales.shape[1], -1) - zeros) * scales).flatten(1)

    centred = []
    for (*ends, _, _), run in groupby(tiles.runs.tolist(), key=lambda row: [*row[:6], 0, 0]):
        rows = list(run)  # neighbouring tiles with the same widths
        sizes = [
            (end - start) * width * WORDS_PER_BIT for start, end, width in zip([0, *ends], ends, WIDTHS, strict=False)
        ]
        words = tiles.words[rows[0][6] * WORDS_PER_BIT :][: len(rows) * sum(sizes)].view(len(rows), -1)
        spans = zip(accumulate(sizes), sizes, WIDTHS, strict=True)
        runs = [_unpack_run(words[:, end - size : end], width) - 2 ** (width - 1) for end, size, width in spans if size]
        centred.append(torch.cat(runs, 1))
    multiples = tiles.scales[..., None].view(torch.uint8).half() + 1  # [tiles, blocks, 128, 4]
    scales = (multiples * tiles.steps.half()[:, :, None]).transpose(1, 2).reshape(count * TILE, blocks * 4, 1)
    return (torch.cat(centred).view(count * TILE, blocks * 4, 32) * scales).flatten(1)


def block_rows(tiles: Tiles, outputs: Tensor) -> Tensor:
    """The weights of some outputs of a block-quantized matrix, as float16 [outputs, K'].

    Values, scales and offsets are each rounded to float16, and then a weight is rounded once.
    """
    kind, tile, n = tiles.kind, outputs // TILE, outputs % TILE
    assert kind is not None
    codes = _block_codes(tiles.words.view(len(tiles.scales), tiles.blocks, -1), kind, tile, n)
    values = (codes - kind.centre).half()
    for code, value in enumerate(kind.table):
        values.masked_fill_(codes == code, value)

    fields = tiles.scales[tile, :, n].contiguous().view(torch.float16 if kind.scale_bits == 16 else torch.uint8)
    if kind.scale_bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], 2)
    fields = fields.half().view(len(outputs), tiles.blocks, -1, TILE // kind.group)  # the third axis: scales, offsets
    if tiles.steps is not None:
        steps = tiles.steps[tile, :, n][..., None].view(torch.float16).repeat_interleave(SUPER_BLOCK // TILE, 1)
        fields = (fields - 128 if kind.scale_bits == 8 else fields) * steps[:, :, : fields.shape[2], None]
    weights = values.view(len(outputs), tiles.blocks, -1, kind.group).float().mul_(fields[:, :, 0, :, None])
    return (weights.sub_(fields[:, :, 1, :, None]) if kind.offsets else weights).half().flatten(1)


def _block_codes(words: Tensor, kind: BlockKind, tile: Tensor, n: Tensor) -> Tensor:
    """The codes of output `n` of each `tile`, as int16 [outputs, blocks, 4, 32], from [tiles, blocks, words]."""
    codes = torch.zeros((), dtype=torch.int16, device=words.device)
    for width, skip in zip(PLANES[kind.bits], (0, PLANES[kind.bits][0]), strict=True):
        if width:
            plane = words[..., skip * WORDS_PER_BIT : (skip + width) * WORDS_PER_BIT]
            halves = plane.unflatten(2, (2 if kind.group == 16 and width == 4 else 1, TILE, -1))
            codes = codes | _slices(halves[tile, :, :, n].flatten(2)[:, :, None], width) << skip
    return codes


def _slices(plane: Tensor, width: int) -> Tensor:
    """The fields of a plane [..., 1, words], as [..., 4 slices, 32 lanes]."""
    lane, j = torch.arange(32, device=plane.device), torch.arange(4, device=plane.device)[:, None]
    shift = ((4 * (lane // (8 * width)) + j) * width).short()
    return (plane[..., lane % (8 * width)] >> shift) & ((1 << width) - 1)


def _unpack_fp8(words: Tensor) -> Tensor:
    """float16 [tiles * 128, blocks * 128] from int16 [tiles, words]."""
    planes = words.unflatten(1, (-1, TILE, 32)).transpose(1, 2)
    even, odd = planes & ~0x407F, (planes & 0x7F) << 7 | (planes & 0x4000) << 1
    return torch.stack([even, odd], 3).reshape(len(words) * TILE, -1).view(torch.float16)


def _unpack_run(words: Tensor, bits: int) -> Tensor:
    """float16 [tiles * 128, blocks * 128] from int16 [tiles, words]."""
    words = words.unflatten(1, (-1, bits * WORDS_PER_BIT))
    codes = torch.zeros((), dtype=torch.int16, device=words.device)
    for width, skip in zip(PLANES[bits], (0, PLANES[bits][0]), strict=True):
        if width:
            plane = words[..., skip * WORDS_PER_BIT : (skip + width) * WORDS_PER_BIT].unflatten(2, (TILE, 1, -1))
            codes = codes | _slices(plane, width) << skip
    return codes.transpose(1, 2).reshape(len(words) * TILE, -1).half()
