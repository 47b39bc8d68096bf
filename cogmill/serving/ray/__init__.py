"""Replicas of the OpenAI server on Ray Serve, one engine each. A cluster's config imports `build`."""

from cogmill.serving.ray.deployment import build

__all__ = ["build"]
