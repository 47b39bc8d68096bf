"""The gated delta net on each backend: against transformers, and the same bits however a sequence is cut into steps."""

import pytest
import torch
from support.pocket import error
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from cogmill.formats.config.architectures import DeltaNetModules
from cogmill.formats.config.mixers import DeltaNetConfig
from cogmill.kernels.backend import cpu_backend, reference_backend, triton_backend
from cogmill.kernels.delta_net import DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.layout import Permutation

SHAPE = DeltaNetConfig(DeltaNetModules(), key_heads=1, value_heads=2, key_dim=20, value_dim=12, taps=4)
VALUES, DRAFTS, TOKENS = SHAPE.value_heads * SHAPE.value_dim, 3, 12
Z_COLUMN, A_COLUMN, COLUMNS = 80, 16, 128


class Layer:
    """Each token is a row of both products."""

    def __init__(self, backend):
        self.device, self.run = backend.device, backend.decode.delta_net
        sizes = (SHAPE.taps, SHAPE.channels), (SHAPE.value_heads,), (SHAPE.value_heads,), (SHAPE.value_dim,)
        convolution, rate, shift, norm = (torch.randn(size).to(self.device) for size in sizes)
        self.rule = DeltaRule(SHAPE, Z_COLUMN, A_COLUMN, convolution, (rate - 2).exp(), shift, norm, 1e-6)
        self.state = DeltaState.allocate(SHAPE, 3, DRAFTS, self.device)
        for stale in (self.state.matrices, self.state.inputs, self.state.prepared):
            stale.fill_(torch.nan)
        self.state.lengths.fill_(5)

    def step(self, *pieces, permutation=None):
        """A piece is a slot, a first position, tokens, and how many of the last of those are drafts."""
        rows = [
            (slot, start + n, max(0, n + 1 + drafts - len(tokens)))
            for slot, start, tokens, drafts in pieces
            for n in range(len(tokens))
        ]
        columns = (torch.tensor(column, dtype=torch.int32, device=self.device) for column in zip(*rows, strict=True))
        planes, gates = (
            part[None].contiguous() for part in torch.cat([piece[2] for piece in pieces]).to(self.device).chunk(2, 1)
        )
        return self.run(planes, gates, self.rule, DeltaRows(*columns), self.state, permutation, torch.float32).cpu()


@pytest.fixture(params=["reference", "cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def layer(request):
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off when there is a card")
    device = torch.device("cuda" if request.param == "cuda" else "cpu")
    if request.param == "reference":
        return Layer(reference_backend(device, torch.half, "it is under test"))
    return Layer(cpu_backend() if request.param == "cpu" else triton_backend(device, torch.half))


def by_transformers(tokens, rule):
    planes, gates = tokens.chunk(2, 1)
    convolution, rate, shift, norm = (x.cpu() for x in (rule.convolution, rule.rate, rule.shift, rule.norm_weight))
    inputs = torch.nn.functional.pad(planes[:, : SHAPE.channels].T, (SHAPE.taps - 1, 0))
    mixed = torch.nn.functional.conv1d(inputs, convolution.T[:, None], groups=SHAPE.channels).T
    *queries_and_keys, values = torch.nn.functional.silu(mixed).split([SHAPE.key_dim, SHAPE.key_dim, VALUES], 1)
    queries, keys = (x[None, :, None].repeat(1, 1, SHAPE.group, 1) for x in queries_and_keys)
    b, a = gates[None, :, : SHAPE.value_heads], gates[None, :, A_COLUMN : A_COLUMN + SHAPE.value_heads]
    read, _ = torch_recurrent_gated_delta_rule(
        queries,
        keys,
        values.view(1, len(tokens), SHAPE.value_heads, -1),
        g=-rate * torch.nn.functional.softplus(a + shift),
        beta=b.sigmoid(),
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    normalized = torch.rms_norm(read[0], [SHAPE.value_dim], norm, rule.eps).flatten(1)
    return normalized * torch.nn.functional.silu(planes[:, Z_COLUMN : Z_COLUMN + VALUES])


def test_it_matches_transformers_beside_padding_and_in_another_order(layer):
    tokens, scatter = torch.randn(TOKENS, 2 * COLUMNS), torch.randperm(VALUES + 8)[:VALUES].int()
    gather = torch.zeros(VALUES + 8, dtype=torch.int32).index_put([scatter.long()], torch.arange(VALUES).int())
    order = Permutation(gather.to(layer.device), scatter.to(layer.device))
    got = layer.step((1, 0, tokens, 0), (-1, 0, tokens[:1], 0), permutation=order)
    assert error(got[:-1, scatter], by_transformers(tokens, layer.rule)) < 1e-5
    assert got.isfinite().all() and not got[-1].any()


def test_cuts_company_snapshots_and_drafts_change_no_bit(layer):
    tokens, wrong = torch.randn(2, TOKENS, 2 * COLUMNS)
    want = layer.step((0, 0, tokens, 0))

    first = layer.step((2, 0, wrong[:1], 0), (0, 0, tokens[:2], 0))[1:]  # in a slot that another sequence has left
    layer.state.copy(0, 1)
    two_of_three = layer.step((1, 2, torch.cat([tokens[2:5], wrong[:1]]), 3))[:3]
    none_of_two = layer.step((1, 5, torch.cat([tokens[5:6], wrong[:2]]), 2), (2, 1, wrong[:1], 0))[:1]
    all_three = layer.step((1, 6, tokens[6:10], 3))
    rest = layer.step((1, 10, tokens[10:], 0))
    assert torch.equal(torch.cat([first, two_of_three, none_of_two, all_three, rest]), want)
