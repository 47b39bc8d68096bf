import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """The device on which the Triton kernels run: a card, or the CPU under Triton's interpreter."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off when there is a card")
    return torch.device("cpu")
