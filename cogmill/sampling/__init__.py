"""The one sampler, for every runtime."""

from cogmill.sampling.sampler import Sampler
from cogmill.sampling.settings import Sampling

__all__ = ["Sampler", "Sampling"]
