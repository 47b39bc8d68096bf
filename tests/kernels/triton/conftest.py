import pytest
import torch

from cogmill.kernels.backend import triton_backend
from cogmill.kernels.card import card_of
from cogmill.kernels.tuning import UNTUNED

pytest.importorskip("triton")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """The device on which the Triton kernels run: a card, or the CPU under Triton's interpreter."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off when there is a card")
    return torch.device("cpu")


@pytest.fixture
def kernels(gpu):
    return triton_backend(gpu, torch.half)


@pytest.fixture
def launch(gpu):
    from cogmill.kernels.triton.launch import Launcher

    return Launcher(card_of(gpu), UNTUNED)
