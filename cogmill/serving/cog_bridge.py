"""What `predict.py` imports. Users keep their own copies of that file, so these names stay here."""

from cogmill.serving.cog.bridge import CHUNK_SECONDS, chunks, prediction, start

__all__ = ["CHUNK_SECONDS", "chunks", "prediction", "start"]
