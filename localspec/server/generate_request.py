"""The one request for replies, which every protocol is translated to."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.server.api_error import APIError
from localspec.server.bodies import Json
from localspec.server.message_files import MessageFiles
from localspec.server.messages import system_message
from localspec.settings.values import Preset

MAX_CHOICES = 16
# The owner's chats and scripts have no salt, so no client's prompt can be matched with theirs.
_SALT = "server:"


@dataclass(frozen=True)
class RawPrompt:
    """A prompt without the template, as `Model.complete` takes it."""

    text: str | Sequence[int]
    suffix: str | None = None
    files: Mapping[str, str] | None = None


@dataclass(frozen=True)
class GenerateRequest:
    """A request for `n` replies to each of `prompts`, which are raw or in OpenAI's shape.

    `options` are the API's. They win over a preset's, and those over the route's `defaults`.
    `instructions` end the user's last message, and `context` is a size that the client asks for.
    """

    model: str
    prompts: Sequence[list[Json] | RawPrompt]
    options: Json
    stream: bool
    n: int = 1
    keep_alive: float | None = None
    defaults: Json = field(default_factory=dict)
    instructions: str = ""
    context: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.n * len(self.prompts) <= MAX_CHOICES:
            raise APIError(400, f"`n` times the prompts must be from 1 to {MAX_CHOICES}.", "n")

    @property
    def prefill_only(self) -> bool:
        """Whether it asks for no tokens, as a client does to have its prompt cached."""
        limit = self.options.get("max_tokens")
        return type(limit) is int and limit == 0

    def with_files_read(self, model: Model, abandoned: Callable[[], bool]) -> "GenerateRequest":
        """The request that `start` needs. To read a document may take a minute."""
        files = MessageFiles(model, abandoned)
        read = [each if isinstance(each, RawPrompt) else files.read(each) for each in self.prompts]
        return replace(self, prompts=read)

    def start(self, model: Model, preset: Preset, truncate: bool | None) -> Iterator[Reply]:
        """Makes the replies. The server's flag `truncate` is a default if True, a ban if False."""
        options: Json = {"truncate": bool(truncate), **self.defaults, **preset.options}
        options |= self.options
        options["cache_salt"] = _SALT + self.options.get("cache_salt", "")
        if truncate is False:
            options["truncate"] = False
        if self.prefill_only:
            options["max_tokens"] = 1
        for prompt, choice in itertools.product(self.prompts, range(self.n)):
            own = dict(options)
            if choice and own.get("seed") not in (None, -1):
                own["seed"] = (own["seed"] + choice) % 2**64
            if isinstance(prompt, RawPrompt):
                infill: Json = {"suffix": prompt.suffix, "files": prompt.files}
                yield model.complete(prompt.text, special=prompt.suffix is None, **infill, **own)
            else:
                has_system = any(message["role"] == "system" for message in prompt[:1])
                system = "" if has_system else preset.system
                yield model.chat(self._messages(prompt, system), **own)

    def _messages(self, given: list[Json], system: str) -> list[Json]:
        messages = system_message(system) + given
        user_turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if self.instructions and user_turns:
            # As a turn of their own they would stay when `truncate` drops the question.
            messages[user_turns[-1]] = _followed_by(messages[user_turns[-1]], self.instructions)
        elif self.instructions:
            messages.append({"role": "user", "content": self.instructions})
        return messages


def _followed_by(message: Json, text: str) -> Json:
    content = message["content"] or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": f"\n\n{text}"}]}
    return message | {"content": f"{content}\n\n{text}"}
