"""Chat messages, checked and copied from whatever the caller passed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.errors import OptionError

Prompt = str | Sequence[Mapping[str, str]]

_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str

    def as_dict(self) -> dict[str, str]:
        return {"role": self.role, "content": self.content}


def messages_of(prompt: Prompt, system: str | None) -> list[Message]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise OptionError("The prompt must be a string or a list of at least one message.")
    messages = [_checked(message) for message in prompt]
    if system is not None and not isinstance(system, str):
        raise OptionError(f"system must be a string, not {system!r:.60}.")
    if system and messages[0].role == "system":
        raise OptionError("Give the system prompt once: as system= or as the first message.")
    return [Message("system", system), *messages] if system else messages


def _checked(message: object) -> Message:
    match message:
        case {"role": str(role), "content": str(content)} if role in _ROLES:
            return Message(role, content)
    raise OptionError(
        f"A message needs a role ({', '.join(_ROLES)}) and a string as content, "
        f"which {message!r:.80} lacks."
    )
