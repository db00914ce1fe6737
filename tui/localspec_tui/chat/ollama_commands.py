"""Turns the commands of `ollama run` into the chat's own, as its users type them from habit."""

from localspec import OptionError

_PARAMETERS = {
    "num_ctx": "context",
    "num_predict": "max_tokens",
    "num_gpu": "gpu_layers",
    "num_thread": "threads",
}
_QUOTES = '"""'


def translate(name: str, argument: str) -> tuple[str, str]:
    """The name and the argument of the command that does the same. Others stay as they are."""
    first, rest = _first_word(argument)
    match name, first, rest:
        case "save", _, _:
            return "preset", f"save {argument}"
        case "set", "system", _:
            return "system", rest
        case "set", "think", "":
            return "think", "on"
        case "set", "nothink", "":
            return "think", "off"
        case "set", "parameter", _:
            return translate("set", rest)
        case "set", "verbose" | "quiet", "":
            raise OptionError("The latest reply always shows its speed. F2 shows more figures.")
        case "set", _, _ if first in _PARAMETERS:
            return "set", f"{_PARAMETERS[first]} {rest}"
    return name, argument


def is_open_quote(text: str) -> bool:
    """Whether a message or a system prompt starts with three quotes that are not closed yet."""
    before, quotes, after = text.partition(_QUOTES)
    starts = before.split() in ([], ["/system"], ["/set", "system"])
    return bool(quotes) and starts and _QUOTES not in after


def unquoted(text: str) -> str:
    """The text without three quotes at each end, if it has those and no others."""
    match text.strip().split(_QUOTES):
        case ["", inside, ""]:
            return inside.strip("\n")
    return text


def _first_word(text: str) -> tuple[str, str]:
    first, rest = [*text.split(maxsplit=1), "", ""][:2]
    return first, rest
