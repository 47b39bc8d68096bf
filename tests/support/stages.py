"""Models in several stages, on devices that need not differ."""

from itertools import pairwise

import torch

from cogmill.model.placement import Place, Planner
from cogmill.runtimes import native

# Its last two layers read the pages of the two before, which leaves the first two free to lie elsewhere.
LONGER_GEMMA4 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}


def cut(monkeypatch, *cuts, backends=None):
    """The next model that is loaded has its stages end at these layers. `backends` makes one for each stage."""

    def places(planner, device):
        return [Place(torch.device("cpu"), range(*run)) for run in pairwise([0, *cuts])]

    monkeypatch.setattr(Planner, "places", places)
    if backends is not None:
        makers = iter(backends)
        monkeypatch.setattr(native, "backend_for", lambda *given: next(makers)(*given))
