"""GGUF files: their headers, and their settings and tensors in transformers' terms."""

from cogmill.formats.gguf.checks import check_adapter, is_adapter, read_model
from cogmill.formats.gguf.header import GgufHeader, read_header

__all__ = ["GgufHeader", "check_adapter", "is_adapter", "read_header", "read_model"]
