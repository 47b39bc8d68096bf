"""Opening an adapter for a base model, and finding its tokenizer. None of this needs the model in memory."""

from pathlib import Path

from cogmill.adapters.ends import check_new_tokens
from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.files import kind_of
from cogmill.formats.gguf.adapter import GgufAdapter
from cogmill.formats.peft.adapter import Adapter
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.folder import for_adapter, has_tokenizer, load_tokenizer
from cogmill.text.tokenizers.gguf_vocabulary import GgufTokenizer


def read_adapter(
    path: Path, checkpoint: Checkpoint, base: Tokenizer, model_folder: Path, *, values: bool = True
) -> tuple[Adapter, Tokenizer]:
    """An adapter and its tokenizer, with every fault found that needs no weights. `values` checks its own too."""
    adapter = open_adapter(path, checkpoint)
    for module, roles in adapter.keys.items() if values else ():
        for role in roles:
            adapter.read(module, role)  # which checks its values
    return adapter, tokenizer_of(adapter, checkpoint, base, model_folder)


def open_adapter(path: Path, checkpoint: Checkpoint) -> Adapter:
    """The reader of an adapter's files, checked against the base's shapes. Packing needs nothing else of them."""
    if not path.is_dir() and kind_of(path) == "gguf":
        return GgufAdapter(path, checkpoint)
    return Adapter(path, checkpoint.shapes, checkpoint.config.norms(), checkpoint.config)


def tokenizer_of(adapter: Adapter, checkpoint: Checkpoint, base: Tokenizer, model_folder: Path) -> Tokenizer:
    """The tokenizer that goes with an adapter, once it is known to name all of the adapter's tokens."""
    vocabulary = checkpoint.config.vocabulary
    is_gguf = isinstance(adapter, GgufAdapter)  # whose folder is not its own
    if adapter.saves_tokens and not is_gguf and has_tokenizer(adapter.folder):  # which knows the tokens that it trained
        if isinstance(base, GgufTokenizer):  # no config beside the model names its end tokens
            tokenizer = load_tokenizer(adapter.folder)
            tokenizer.end_ids, tokenizer.guessed_end_ids = tokenizer.end_ids | base.end_ids, base.guessed_end_ids
        else:
            tokenizer = load_tokenizer(adapter.folder, model_folder)
        tokenizer.chat_template = tokenizer.chat_template or base.chat_template
    elif adapter.vocabulary > max(vocabulary, len(base.pieces)):
        raise ModelError(
            f"{adapter.folder} enlarges the vocabulary from {vocabulary} to {adapter.vocabulary} tokens, "
            "but holds no tokenizer that names them"
        )
    elif adapter.vocabulary < min(vocabulary, len(base.pieces)):
        raise ModelError(
            f"{adapter.folder} has rows for {adapter.vocabulary} tokens, and the tokenizer has {len(base.pieces)}. "
            "Was the adapter trained on another base?"
        )
    elif isinstance(adapter, GgufAdapter):
        tokenizer = base.with_template(adapter.header.chat_template)
    else:
        tokenizer = for_adapter(base, adapter.folder)
    check_new_tokens(adapter, checkpoint)
    return tokenizer
