"""Small mixtures of experts with awkward sizes, and what they should give."""

import torch

from cogmill.adapters import pack
from cogmill.formats.quantized import dense
from cogmill.kernels.ops import ExpertAdapters, LoraRows, LoraSite
from support.matrices import ALL_WIDTHS, SYMMETRIC, quantized

HIDDEN, INNER, COUNT = 416, 96, 5
_FEW_WIDTHS = [(5, 32, 0.3), (3, 32, 0.7)]
KINDS = {  # of each expert's gate, up and down; None is not quantized
    "plain": [[None] * 3] * COUNT,
    "4-bit": [[(4, 128, False)] * 3] * COUNT,
    "act-order": [[(4, 32, True)] * 3] * COUNT,
    "exl2": [[ALL_WIDTHS, _FEW_WIDTHS, [(4, 32, 1)]], *[[_FEW_WIDTHS, ALL_WIDTHS, _FEW_WIDTHS]] * (COUNT - 1)],
    "fp8": [[128] * 3] * COUNT,
    "every expert different": [
        [(4, 32, True), None, (3, 48, True)],
        [None, None, SYMMETRIC],
        [(8, 64, False), (4, 48, True), None],
        [_FEW_WIDTHS, _FEW_WIDTHS, (3, 48, True)],
        [128, (8, 128, False), _FEW_WIDTHS],
    ],
}


def mixture(folder, device, kind):
    """Each expert's gate, up and down. Its gate and up share an input order, as they do in real files."""

    def matrix(kind, inputs, outputs, order):
        if kind is None:
            return (torch.randn(outputs, inputs) / inputs**0.5).to(device, torch.half)
        return quantized(folder, device, inputs, kind, order, outputs)

    orders = [torch.randperm(HIDDEN) for _ in range(COUNT)]
    return [
        (matrix(gate, HIDDEN, INNER, order), matrix(up, HIDDEN, INNER, order), matrix(down, INNER, HIDDEN, None))
        for (gate, up, down), order in zip(KINDS[kind], orders, strict=True)
    ]


def step(rows, experts, dtype):
    """Inputs, and the planes of a router and of a shared expert. The first row's logits are all the same."""
    device, logits = experts.down.stacks[0].places.device, torch.randn(2, rows, 128)
    logits[:, 0] = 1
    x, shared = torch.randn(rows, experts.gate_up.inputs), torch.randn(3, rows, experts.down.columns) / 10
    return x.to(device, dtype), logits.to(device), shared.to(device)


def expected(x, logits, router, matrices, shared):
    x, logits, y = x.double(), logits.sum(0).double(), torch.zeros_like(x, dtype=torch.double)
    weights = [[dense(matrix).double() for matrix in expert] for expert in matrices]
    for row, shares in enumerate(logits[:, : len(matrices)].softmax(1).tolist()):
        chosen = sorted(range(len(shares)), key=shares.__getitem__, reverse=True)[: router.top_k]
        for expert in chosen:
            gate, up, down = weights[expert]
            share = shares[expert] / (sum(shares[n] for n in chosen) if router.normalize else 1)
            y[row] += share * down @ (torch.nn.functional.silu(gate @ x[row]) * (up @ x[row]))
    if router.shared_column is not None:
        y += logits[:, router.shared_column, None].sigmoid() * shared.sum(0)[:, : x.shape[1]]
    return y


def adapters_for(experts, rows, add):
    """Random adapters of ranks 5 and 72 on the experts, and one that is not on them. The first row has none."""
    widest, device = max(experts.gate_up.columns, experts.down.columns), experts.down.stacks[0].places.device
    targets = [pack.Target(1, "experts", 0, (widest, widest), None, None, None, n) for n in range(experts.count)]
    pool, places = (each.to(device) for each in pack.sample(targets, torch.half, (5, 72, 8)))
    places, scales = places[torch.arange(rows) % len(places)], torch.linspace(0.5, 1.5, rows, device=device)
    gate_up, down = LoraSite(0, (0, experts.gate_up.columns // 2), experts.count), LoraSite(1, (0,), experts.count)
    return ExpertAdapters(add, gate_up, down, LoraRows(places, places, scales, pool, 128))
