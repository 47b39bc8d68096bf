"""The pocket model with its last tokens, which are rare characters, respelt as added tokens."""

import json

import gguf
from sentencepiece import sentencepiece_model_pb2

from support import pocket
from support.pocket import POCKET

# Where the spellings go. In the two with "config", only `added_tokens_decoder` says that they are added tokens.
FORMS = ["tokenizer.json", "tokenizer.json and config", "tokenizer.model", "tokenizer.model and config", "gguf"]


def model(form, folder, *, plain=(), special=(), template=None):
    """Its path, and the ids by spelling."""
    ids = {spelling: 639 - n for n, spelling in enumerate([*plain, *special])}
    if form == "gguf":
        kinds = {s: gguf.TokenType.CONTROL if s in special else gguf.TokenType.USER_DEFINED for s in ids}
        tokens = {n: (spelling, kinds[spelling]) for spelling, n in ids.items()}
        return edited_gguf(POCKET / "gguf/pocket-Q4_K_M.gguf", folder / "model.gguf", tokens, template), ids

    folder = pocket.copy("fp16", folder)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    entries = {n: {"content": spelling, "special": spelling in special, **flags} for spelling, n in ids.items()}
    if template:
        pocket.edit_json(folder / "tokenizer_config.json", chat_template=template)
    if form.endswith("config"):
        pocket.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=entries)
    if form.startswith("tokenizer.json"):
        content = json.loads((folder / "tokenizer.json").read_text())
        content["model"]["vocab"] = {word: n for word, n in content["model"]["vocab"].items() if n not in entries}
        if not form.endswith("config"):
            content["model"]["vocab"] |= ids
            content["added_tokens"] += [{"id": n, **entry} for n, entry in entries.items()]
        (folder / "tokenizer.json").write_text(json.dumps(content))
        return folder, ids

    (folder / "tokenizer.json").unlink()
    proto = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    for spelling, n in ids.items():
        piece = proto.pieces[n]
        control = spelling in special and not form.endswith("config")  # Gemma's turn tokens are user-defined pieces
        piece.piece, piece.type = spelling, piece.CONTROL if control else piece.USER_DEFINED
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    return folder, ids


def edited_gguf(source, path, tokens=None, template=None):
    """`tokens` maps an id to its new spelling and type."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama")
    changed = {"general.architecture", *(["tokenizer.chat_template"] if template else [])}
    lists = ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type"]
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in changed:
            value = field.contents()
            for n, token in (tokens or {}).items() if key in lists else ():
                value[n] = token[lists.index(key)]
            writer.add_key_value(key, value, *field.types)
    if template:
        writer.add_chat_template(template)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path
