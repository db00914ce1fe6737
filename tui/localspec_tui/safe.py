"""Makes text from users, models and files harmless to a terminal."""

_VISIBLE = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
_VISIBLE |= dict.fromkeys((*range(0x7F, 0xA0), *range(0xD800, 0xE000)), "\ufffd")
_VISIBLE[ord("\r")] = ""


def safe(text: object) -> str:
    """Control characters become their pictures, so no escape sequence survives."""
    return str(text).translate(_VISIBLE)
