"""From the tools of a chat or a response to the plain functions that `Params` takes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.params import TOOL_NAME

# OpenAI runs these itself, or has trained its models on them. A model here is not shown them, and never calls one.
BUILT_IN = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp", "clock"),
    *("computer", "local_shell", "shell", "apply_patch", "programmatic_tool_calling", "video_read"),
)
_UNSEEN = ("defer_loading", "output_schema", "cache_control", "allowed_callers")  # by the model


class Tools(NamedTuple):
    functions: Any
    choice: Any
    namespaced: dict[str, tuple[str, str]]  # by the name that the model is shown, a namespace and the name within it


def tools_of(fields: Mapping[str, Any]) -> Tools:
    """What is wrong with a function itself is left for `Params` to refuse."""
    given = fields.get("tools")
    choice: Any = fields.get("tool_choice")
    if _is_built_in(choice):
        message = f"tool_choice demands {brief(choice['type'])}, a built-in tool that this server does not have"
        raise InputError(message, "tool_choice")
    if not isinstance(given, list):
        return Tools(given, choice, {})
    functions, namespaced = [], {}
    for tool in given:
        if isinstance(tool, dict) and tool.get("type") == "namespace":
            for name, function in _members(tool):
                functions.append(function)
                namespaced[function["name"]] = tool["name"], name
        elif not _is_built_in(tool):
            functions.append(tool)
    limits.check(len(functions), limits.TOOLS, "entries", "tools")
    functions = [_visible(function) for function in functions if _is_direct(function)]

    match choice:
        case {"type": "allowed_tools"}:
            functions, choice = _allowed(choice.get("allowed_tools", choice), functions, namespaced)
        case {"type": "function", "namespace": str(namespace), "name": str(name)}:
            choice = qualified(namespace, name)
    return Tools(functions, choice, namespaced)


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a function."""
    return f"{namespace}__{name}" if namespace else name


def _members(namespace: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each function's own name, and the function as the model sees it. The first brings the namespace's description."""
    prefix, members, about = namespace.get("name"), namespace.get("tools"), namespace.get("description")
    if not (isinstance(prefix, str) and TOOL_NAME.fullmatch(prefix) and isinstance(members, list)):
        raise InputError("a namespace in tools should have a name such as a tool has, and a list of tools", "tools")
    for n, member in enumerate(members):
        if not isinstance(member, dict) or not isinstance(name := member.get("name"), str):
            raise InputError(f"the namespace {brief(prefix)} holds {brief(member)}, which has no name", "tools")
        function = member | {"name": qualified(prefix, name)}
        if n == 0 and about:
            function["description"] = f"{member.get('description') or ''}\n\nOf all {prefix} tools: {about}".lstrip()
        yield name, function


def _allowed(allowed: Any, functions: list[Any], namespaced: dict[str, tuple[str, str]]) -> tuple[list[Any], str]:
    """The functions that `allowed_tools` leaves, and its mode."""
    match allowed:
        case {"mode": "auto" | "required" as mode, "tools": list(entries)}:
            pass
        case _:
            raise InputError("allowed_tools should have a mode, auto or required, and a list of tools", "tool_choice")
    offered, names = set(map(_name_of, functions)), set[str | None]()
    for entry in entries:
        if _is_built_in(entry):
            continue
        name = _name_of(entry)
        found = {name} & offered or {shown for shown, (namespace, _) in namespaced.items() if namespace == name}
        if not found:
            raise InputError(f"allowed_tools names {brief(name)}, which is not among the tools", "tool_choice")
        names |= found
    return [function for function in functions if _name_of(function) in names], mode


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"namespace": str(namespace), "name": str(name)}:
            return qualified(namespace, name)
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _is_built_in(tool: Any) -> bool:
    """A type may end in a date or in `preview`."""
    return isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind.startswith(BUILT_IN)


def _is_direct(tool: Any) -> bool:
    """Any other function is for a built-in tool to call."""
    callers = tool.get("allowed_callers") if isinstance(tool, dict) else None
    return not isinstance(callers, list) or "direct" in callers


def _visible(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if isinstance(inner := tool.get("function"), dict):
        tool = tool | {"function": {key: value for key, value in inner.items() if key not in _UNSEEN}}
    return {key: value for key, value in tool.items() if key not in _UNSEEN}
