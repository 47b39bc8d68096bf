"""The endings with which a prompt in one of the older, plain-text formats hands over to the assistant."""

_CUES = {  # each with the labels that its format gives to the user's turn
    "ASSISTANT:": ("USER:", "HUMAN:"),
    "Assistant:": ("User:", "Human:"),
    "assistant:": ("user:", "human:"),
    "### Response:": ("### Instruction:",),
    "[/INST]": ("[INST]",),
    "<|assistant|>": ("<|user|>", "<|prompter|>"),
}
_AS_LINES = {"### assistant:", *map(str.lower, _CUES)}


def ends_in_cue(prompt: str) -> bool:
    """A cue counts on a line of its own, or after its format's label for the user. Any other is part of a sentence."""
    prompt = prompt.rstrip()
    if prompt.rpartition("\n")[2].strip().lower() in _AS_LINES:
        return True
    return any(prompt.endswith(cue) and any(label in prompt for label in labels) for cue, labels in _CUES.items())
