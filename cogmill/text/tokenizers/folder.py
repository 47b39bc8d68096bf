"""The tokenizer of a Hugging Face folder, with what the folder's configs say about BOS, end tokens and chat."""

from pathlib import Path
from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_json, read_text
from cogmill.text.tokenizers.base import MAX_TOKENS, AddedToken, Tokenizer
from cogmill.text.tokenizers.tokenizer_json import MATCHING, JsonTokenizer
from cogmill.text.tokenizers.tokenizer_model import SentencePieceTokenizer

FILES = ("tokenizer.json", "tokenizer.model")
_CONFIGS = ("config.json", "generation_config.json")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def load_tokenizer(folder: Path, model_folder: Path | None = None) -> Tokenizer:
    """`model_folder` is the base model's, where `folder` is that of an adapter with tokens of its own."""
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} holds neither {' nor '.join(FILES)}")
    path = folder / "tokenizer_config.json"
    config, roles = _settings(folder)
    extra = config.get("additional_special_tokens") or []
    named = {*roles.values(), *(_spelling(token, path) for token in (extra if isinstance(extra, list) else [extra]))}

    listed = _added_tokens(folder, config, named)
    tokenizer: JsonTokenizer | SentencePieceTokenizer
    if (folder / FILES[0]).exists():
        tokenizer = JsonTokenizer(folder / FILES[0], named, listed)
    else:
        tokenizer = SentencePieceTokenizer(folder / FILES[1], {n: token[:2] for n, token in listed.items()}, config)

    model_folder = model_folder or folder
    ends = _token_ids(model_folder, "eos_token_id", len(tokenizer.pieces), _CONFIGS[::-1])
    starts = _token_ids(model_folder, "bos_token_id", len(tokenizer.pieces), _CONFIGS)
    start = tokenizer.special.get(roles.get("bos_token", ""), tokenizer.bos_id)
    if tokenizer.bos_id is None and config.get("add_bos_token"):
        tokenizer.bos_id = start if start is not None else next(iter(starts), None)
    elif config.get("add_bos_token") is False:
        tokenizer.bos_id = None
    if roles.get("eos_token") in tokenizer.special:
        ends.append(tokenizer.special[roles["eos_token"]])
    tokenizer.end_ids = frozenset(ends) or tokenizer.end_ids
    fallback = {"bos_token": starts, "eos_token": ends}
    tokenizer.template_tokens = {k: tokenizer.decode(v[:1], special=True) for k, v in fallback.items() if v} | roles
    tokenizer.chat_template = _chat_template(folder, config)
    tokenizer.tool_template = _chat_template(folder, config, "tool_use")
    return tokenizer


def for_adapter(base: Tokenizer, folder: Path) -> Tokenizer:
    """The base's tokenizer, with the chat template in the adapter's `folder` if there is one."""
    config, roles = _settings(folder)
    own = base.with_template(_chat_template(folder, config))
    if own is not base:  # its template may close a turn with another `eos_token`
        own.tool_template = _chat_template(folder, config, "tool_use")
        own.template_tokens = base.template_tokens | {
            role: name for role, name in roles.items() if name in base.special
        }
    return own


def _settings(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The tokenizer's config, and the spellings that it gives for `bos_token` and its kin."""
    path = folder / "tokenizer_config.json"
    config = read_json(folder / "special_tokens_map.json", optional=True) | read_json(path, optional=True)
    return config, {role: _spelling(config[role], path) for role in _ROLES if config.get(role)}


def _spelling(token: Any, path: Path) -> str:
    spelling = token.get("content") if isinstance(token, dict) else token
    if not isinstance(spelling, str):
        raise ModelError(f"{path}: {brief(token)} is not a token")
    return spelling


def _added_tokens(folder: Path, config: dict[str, Any], named: set[str]) -> dict[int, AddedToken]:
    """The tokens that the configs list, by id. The tokenizer's own file may lack them."""
    try:
        listed = read_json(folder / "added_tokens.json", optional=True)
        added = {int(n): AddedToken(spelling, spelling in named, {}) for spelling, n in listed.items()}
        for n, token in (config.get("added_tokens_decoder") or {}).items():
            special = bool(token.get("special")) or token["content"] in named
            matching = {key: bool(token[key]) for key in MATCHING if key in token}
            added[int(n)] = AddedToken(str(token["content"]), special, matching)
        if not all(0 <= n < MAX_TOKENS and token.spelling for n, token in added.items()):
            raise ValueError("an id is out of range, or a token is empty")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{folder}: added_tokens.json or tokenizer_config.json is damaged ({error})") from None
    return added


def _token_ids(folder: Path, key: str, size: int, files: tuple[str, ...]) -> list[int]:
    """The ids under `key` in the first of the files that has any. A later file's may be stale."""
    ids: list[int] = []
    for name in files:
        value = read_json(folder / name, optional=True).get(key)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in listed):
            raise ModelError(f"{folder / name}: {key}={brief(value)} should be a token id or a list of them")
        ids = ids or [token for token in listed if 0 <= token < size]  # old configs use -1 for none
    return ids


def _chat_template(folder: Path, config: dict[str, Any], name: str = "default") -> str | None:
    file = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
    if file.exists():
        return read_text(file)
    given = config.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    fault = f"{folder / 'tokenizer_config.json'}: chat_template should be text, or a list with a default"
    if isinstance(given, list):  # several, by name
        named = [one.get("template") for one in given if isinstance(one, dict) and one.get("name") == name]
        if not named and name == "default":
            raise ModelError(fault)
        template = named[0] if named else None
    else:
        template = given if name == "default" else None
    if template is not None and not isinstance(template, str):
        raise ModelError(fault)
    return template
