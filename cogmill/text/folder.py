"""The tokenizer of a Hugging Face folder: tokenizer.json or tokenizer.model, and the settings around them."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from cogmill.errors import ModelError, brief
from cogmill.formats.files import first_bytes, read_json, read_text
from cogmill.text.tokenizer import Tokenizer, sentencepiece_bytes

FILES = ("tokenizer.json", "tokenizer.model")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_MAX_TOKENS = 2**24
# A protobuf's later fields override its earlier ones. This one is `normalizer_spec { add_dummy_prefix: false }`.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def load_tokenizer(folder: Path, model_folder: Path | None = None) -> Tokenizer:
    """`model_folder` is the base model's, where `folder` is that of an adapter with tokens of its own."""
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} holds neither {' nor '.join(FILES)}")
    path = folder / "tokenizer_config.json"
    config = read_json(folder / "special_tokens_map.json", optional=True) | read_json(path, optional=True)
    roles = {role: _spelling(config[role], path) for role in _ROLES if config.get(role)}
    extra = config.get("additional_special_tokens") or []
    named = {*roles.values(), *(_spelling(token, path) for token in (extra if isinstance(extra, list) else [extra]))}

    tokenizer: JsonTokenizer | SentencePieceTokenizer
    if (folder / FILES[0]).exists():
        tokenizer = JsonTokenizer(folder / FILES[0], named)
    else:
        tokenizer = SentencePieceTokenizer(folder / FILES[1], _added_tokens(folder, config, named), config)

    model_folder = model_folder or folder
    ends = _token_ids(model_folder, "eos_token_id", len(tokenizer.pieces))
    starts = _token_ids(model_folder, "bos_token_id", len(tokenizer.pieces))
    start = tokenizer.special.get(roles.get("bos_token", ""), tokenizer.bos_id)
    if tokenizer.bos_id is None and config.get("add_bos_token"):
        tokenizer.bos_id = start if start is not None else next(iter(starts), None)
    elif config.get("add_bos_token") is False:
        tokenizer.bos_id = None
    if roles.get("eos_token") in tokenizer.special:
        ends.append(tokenizer.special[roles["eos_token"]])
    tokenizer.end_ids |= frozenset(ends)
    fallback = {"bos_token": starts, "eos_token": ends}
    tokenizer.template_tokens = {k: tokenizer.decode(v[:1], special=True) for k, v in fallback.items() if v} | roles
    tokenizer.chat_template = _chat_template(folder, config)
    return tokenizer


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, named_special: set[str]) -> None:
        text = read_text(path)
        try:
            self._library = library = tokenizers.Tokenizer.from_str(text)
        except BaseException as error:  # the library raises bare Exceptions, and a Rust panic is not even that
            if isinstance(error, KeyboardInterrupt):
                raise
            raise ModelError(f"{path} is not a tokenizer that can be read: {error}") from None
        library.no_truncation()  # quantizers often save these switched on
        library.no_padding()
        if getattr(library.model, "dropout", None):
            library.model.dropout = None
        vocabulary = library.get_vocab()
        if not 0 < (size := max(vocabulary.values(), default=-1) + 1) <= _MAX_TOKENS:
            raise ModelError(f"{path} has token ids up to {size - 1:,}; the limit is {_MAX_TOKENS:,}")

        added = library.get_added_tokens_decoder()
        self.special = {token.content: n for n, token in added.items() if token.special}
        self.special |= {name: vocabulary[name] for name in named_special if name in vocabulary}
        self.end_ids = frozenset()
        marked = library.encode("a")  # shows whether the post-processor adds BOS
        self.bos_id = marked.ids[0] if marked.special_tokens_mask[:1] == [1] else None

        decoder = library.decoder.__getstate__().decode() if library.decoder else "none"
        if '"ByteLevel"' not in decoder and "▁" not in json.dumps(json.loads(decoder), ensure_ascii=False):
            raise ModelError(f"{path}: only byte-level and SentencePiece decoders are supported, not {brief(decoder)}")
        to_bytes = _byte_level_bytes if '"ByteLevel"' in decoder else sentencepiece_bytes
        self.pieces = [b""] * size
        for piece, n in vocabulary.items():
            self.pieces[n] = piece.encode() if n in added or piece in self.special else to_bytes(piece)
        self.adds_space = b"".join(map(self.piece, library.encode("a", add_special_tokens=False).ids)) == b" a"

        # Special tokens enter the library under names that nobody can guess, and their own spellings become text.
        # Splitting the text ourselves instead would lose its rules for the spaces around them.
        library.add_special_tokens([name for name, n in self.special.items() if n not in added])
        library.encode_special_tokens = True
        nonce = secrets.token_hex(8)
        self._aliases = {n: f"\ue000{nonce}{n}\ue001" for n in self.special.values()}
        sides = {n: {"lstrip": token.lstrip, "rstrip": token.rstrip} for n, token in added.items()}
        library.add_tokens(
            [tokenizers.AddedToken(name, normalized=False, **sides.get(n, {})) for n, name in self._aliases.items()]
        )
        self._real_ids = {library.token_to_id(name): n for n, name in self._aliases.items()}

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        (encoding,) = self._library.encode_batch_fast([text], add_special_tokens=False)  # this form frees the GIL
        return [self._real_ids.get(token, token) for token in encoding.ids]


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, added: dict[int, tuple[str, bool]], config: dict[str, Any]) -> None:
        first_bytes(path)
        try:
            library = sentencepiece.SentencePieceProcessor(model_proto=(proto := path.read_bytes()))
            spellings = [library.id_to_piece(n) for n in range(library.get_piece_size())]
            self.adds_space = "".join(map(library.id_to_piece, library.encode("a"))).startswith("▁")
            self._library = sentencepiece.SentencePieceProcessor(model_proto=proto + _NO_DUMMY_PREFIX)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is not a SentencePiece model: {error}") from None
        self._legacy = config.get("legacy") is True  # a space after every special token, not only at the start
        self.pieces = [sentencepiece_bytes(spelling) for spelling in spellings]
        self.pieces += [b""] * (max(added, default=0) + 1 - len(spellings))
        self.special = {s: n for n, s in enumerate(spellings) if library.is_control(n) or library.is_unknown(n)}
        self.special |= {spelling: n for n, (spelling, special) in added.items() if special}
        self._plain_added = {spelling: n for n, (spelling, special) in added.items() if not special}
        for n, (spelling, _) in added.items():
            self.pieces[n] = spelling.encode()
        self.bos_id = library.bos_id() if library.bos_id() >= 0 else None
        self.end_ids = frozenset([library.eos_id()] if library.eos_id() >= 0 else [])

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        for spelling in sorted(self._plain_added, key=len, reverse=True):
            parts = [piece for part in parts for piece in _cut(part, spelling, self._plain_added[spelling])]
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:
                space = self.adds_space and (self._legacy or not ids) and not part.startswith(" ")
                ids += self._library.encode(" " * space + part)
        return ids


def _cut(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    pieces: list[str | int] = []
    for text in part.split(spelling):
        pieces += [text, token]
    return [piece for piece in pieces[:-1] if piece != ""]


def _byte_alphabet() -> dict[str, int]:
    """GPT-2 spells each byte as one visible character: itself if it is visible, else the next one from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return piece.encode()


def _spelling(token: Any, path: Path) -> str:
    spelling = token.get("content") if isinstance(token, dict) else token
    if not isinstance(spelling, str):
        raise ModelError(f"{path}: {brief(token)} is not a token")
    return spelling


def _added_tokens(folder: Path, config: dict[str, Any], named: set[str]) -> dict[int, tuple[str, bool]]:
    """Tokens that tokenizer.model lacks, as id: (spelling, whether it is special)."""
    try:
        listed = read_json(folder / "added_tokens.json", optional=True)
        added = {int(n): (spelling, spelling in named) for spelling, n in listed.items()}
        for n, token in (config.get("added_tokens_decoder") or {}).items():
            added[int(n)] = (str(token["content"]), bool(token.get("special")) or token["content"] in named)
        if not all(0 <= n < _MAX_TOKENS and spelling for n, (spelling, _) in added.items()):
            raise ValueError("an id is out of range, or a token is empty")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{folder}: added_tokens.json or tokenizer_config.json is damaged ({error})") from None
    return added


def _token_ids(folder: Path, key: str, size: int) -> list[int]:
    ids = []
    for name in ("config.json", "generation_config.json"):
        value = read_json(folder / name, optional=True).get(key)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in listed):
            raise ModelError(f"{folder / name}: {key}={brief(value)} should be a token id or a list of them")
        ids += [token for token in listed if 0 <= token < size]  # old configs use -1 for none
    return ids


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = config.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(template, list):  # several, by name
        template = next((t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), 0)
    if template is not None and not isinstance(template, str):
        raise ModelError(f"{folder / 'tokenizer_config.json'}: chat_template should be text, or a list with a default")
    return template
