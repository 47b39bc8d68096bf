"""From a checkpoint and its adapters to a stage. One matrix at a time is read, and repacked on the device."""

from collections.abc import Callable, Sequence
from functools import cache

from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.model import EMBEDDING, FINAL_NORM, HEAD, LAYER_EMBEDDING, in_layer, layer_of
from cogmill.formats.peft.adapter import Adapter
from cogmill.kernels.backend import Backend
from cogmill.model.layers.embeddings import LayerEmbeddings
from cogmill.model.layers.layer import Layer, Norm
from cogmill.model.layers.loading import LayerReader
from cogmill.model.layers.vocabulary import Embedding, Head, Table, table_dtype
from cogmill.model.stage import Ends, Stage


def load_stage(
    checkpoint: Checkpoint,
    adapters: Sequence[Adapter],
    backend: Backend,
    numbers: range | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> Stage:
    """The layers with these numbers, or else the whole model. `advance` is told of each."""
    config, reader = checkpoint.config, LayerReader(checkpoint, adapters, backend)
    numbers = numbers or range(config.layers)

    def read_layers() -> tuple[list[Layer], Norm | None]:
        layers = []
        for n in numbers:
            layers.append(reader.layer(n))
            advance(1)
        return layers, reader.handover() if len(numbers) < config.layers else None

    if numbers.start:
        (layers, handover), ends = read_layers(), None
        unscalable, targets = reader.replace_norms, reader.targets
    else:
        head = Head(backend, checkpoint, adapters)  # the largest matrix, while there is most room
        embedding = Embedding(backend, checkpoint, head, adapters)
        layer_embeddings = _layer_embeddings(checkpoint, adapters, backend, reader)
        layers, handover = read_layers()
        ends = Ends(embedding, layer_embeddings, reader.next_norm(FINAL_NORM, head.permutation), head)
        unscalable = embedding.replaced_by | head.replaced_by | reader.replace_norms
        targets = reader.targets | {HEAD: head.target}
    return Stage(config, numbers, layers, ends, handover, len(adapters), unscalable, targets, reader.linears)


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
    """What the base's matrices will take once they are loaded."""
    return sum(bytes_by_layer(checkpoint, backend))


def bytes_by_layer(checkpoint: Checkpoint, backend: Backend) -> list[int]:
    """The same for each layer. The embedding and the head count as the first one's."""
    sizes, size_of = [0] * checkpoint.config.layers, cache(backend.layout.size)
    for module, outline in checkpoint.outlines.items():
        sizes[layer_of(module)] += size_of(outline)
    sizes[0] += sum(_table_bytes(checkpoint, backend, module) for module in checkpoint.config.embeddings())
    return sizes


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
