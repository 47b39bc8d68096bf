"""What `predict.py` imports. Users keep their own copies of that file, so these names stay here."""

from cogmill.serving.cog.bridge import chunks, prediction, start
from cogmill.serving.cog.prediction import CHUNK_SECONDS

__all__ = ["CHUNK_SECONDS", "chunks", "prediction", "start"]
