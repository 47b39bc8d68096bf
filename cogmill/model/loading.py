"""From a checkpoint and its adapters to a model. One matrix at a time is read, and repacked on the device."""

from collections import Counter
from collections.abc import Callable, Sequence

from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import EMBEDDING, FINAL_NORM, HEAD, LAYER_EMBEDDING, in_layer
from cogmill.formats.peft import Adapter
from cogmill.kernels.backend import Backend
from cogmill.model.layer_embeddings import LayerEmbeddings
from cogmill.model.layer_loading import LayerReader
from cogmill.model.model import Model
from cogmill.model.vocabulary import Embedding, Head, Table, table_dtype


def load_model(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend, advance: Callable[[int], None]
) -> Model:
    """`advance` is told of each layer."""
    reader, layers = LayerReader(checkpoint, adapters, backend), []
    head = Head(backend, checkpoint, adapters)  # the largest matrix, while there is most room
    embedding = Embedding(backend, checkpoint, head, adapters)
    layer_embeddings = _layer_embeddings(checkpoint, adapters, backend, reader)
    for n in range(checkpoint.config.layers):
        layers.append(reader.layer(n))
        advance(1)
    norm = reader.next_norm(FINAL_NORM, head.permutation)
    unscalable = embedding.replaced_by | head.replaced_by | reader.replace_norms
    targets = reader.targets | {HEAD: head.target}
    return Model(
        checkpoint.config,
        embedding,
        layers,
        norm,
        head,
        len(adapters),
        unscalable,
        targets,
        reader.linears,
        layer_embeddings,
    )


def _layer_embeddings(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend, reader: LayerReader
) -> LayerEmbeddings | None:
    config, names = checkpoint.config, LAYER_EMBEDDING
    if not config.layer_embedding:
        return None
    if larger := next((adapter for adapter in adapters if adapter.vocabulary > config.vocabulary), None):
        raise ModelError(f"{larger.tensors.files[0]} enlarges the vocabulary, but {names.table} has no more rows")
    table = Table.of(checkpoint.embedding(backend.device, names.table), backend)
    projection, norm_weight = reader.linear("layer_embedding", [names.projection]), reader.parameter(names.norm_weight)
    return LayerEmbeddings(table, projection, norm_weight, config.eps, backend.dtype)


def weight_bytes(checkpoint: Checkpoint, backend: Backend) -> int:
    """What `load_model` will take for the base's matrices."""
    matrices = sum(n * backend.layout.size(matrix) for matrix, n in Counter(checkpoint.outlines.values()).items())
    return matrices + sum(_table_bytes(checkpoint, backend, module) for module in checkpoint.config.embeddings())


def step_bytes(checkpoint: Checkpoint, backend: Backend) -> int:
    """The part of `weight_bytes` that is not in experts or layers' embeddings which a token passes over."""
    idle, mixture, names = 0, checkpoint.config.mixture, checkpoint.config.architecture.modules.experts
    if mixture and names:
        expert = [checkpoint.outlines[in_layer(n, name)] for n in mixture.layers for name in names.expert(0)]
        idle = (mixture.experts - mixture.top_k) * sum(map(backend.layout.size, expert))
    if checkpoint.config.layer_embedding:
        idle += _table_bytes(checkpoint, backend, LAYER_EMBEDDING.table)
    return weight_bytes(checkpoint, backend) - idle


def _table_bytes(checkpoint: Checkpoint, backend: Backend, module: str) -> int:
    table = checkpoint.embedding_outline(module)
    if table.blocks or (module == EMBEDDING and checkpoint.tied):
        return backend.layout.size(table)
    return table.inputs * table.outputs * table_dtype(checkpoint, backend).itemsize
