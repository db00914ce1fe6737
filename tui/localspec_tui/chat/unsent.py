"""The message that the user is writing, apart from the text in the box."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from localspec import OptionError
from localspec_tui.chat import attachments, commands, ollama_commands
from localspec_tui.chat.message import Attachment, Message
from localspec_tui.chat.model_host import ModelState


@dataclass
class UnsentMessage:
    """An unsent message's attachments. `editing` is the position of the one that it replaces.

    `reading` has the files that are still being read, which takes seconds for a long document.
    """

    editing: int | None = None
    attachments: list[Attachment] = field(default_factory=list)
    reading: dict[asyncio.Task[None], Path] = field(default_factory=dict)

    def attach(self, path: Path, model: ModelState | None) -> asyncio.Task[None]:
        async def read() -> None:
            try:
                attached = await asyncio.to_thread(attachments.attach, path)
                refuse_unseen_images([attached], model)
                if attached not in self.attachments:
                    self.attachments.append(attached)
            finally:
                del self.reading[task]

        self.reading[task := asyncio.create_task(read())] = path
        return task

    async def read(self, typed: str) -> Message | None:
        """`with_text` off the event loop. It gives None if an `attach` under way has failed."""
        if self.reading:
            done, _ = await asyncio.wait(self.reading)
            if any(task.exception() for task in done):
                return None
        if attachments.mentioned(typed):
            return await asyncio.to_thread(self.with_text, typed)
        return self.with_text(typed)

    def with_text(self, typed: str) -> Message:
        """The message as it would be sent now, with the files that the text mentions."""
        typed = ollama_commands.unquoted(typed)
        if typed.startswith("//") and commands.parse(typed[1:]):
            typed = typed[1:]
        mentioned = [attachments.attach(path) for path in attachments.mentioned(typed)]
        attached = [each for each in self.attachments if each not in mentioned] + mentioned
        return Message(0, None, "user", typed.rstrip(), attachments=attached)

    def summary(self, model: ModelState | None, mentioned: Sequence[Path], sending: bool) -> str:
        """The line that stands above the box. `mentioned` are the paths after an @ in it."""
        if reading := [*self.reading.values(), *(mentioned if sending else ())]:
            return f"Reading {', '.join(map(_name, reading))}…"
        if image := _unseen_image(self.attachments, model):
            return f"This model cannot see {image.name} · F4 lists the models · Esc removes"
        if model and not model.takes_images:
            for path in filter(attachments.is_image, mentioned):
                return f"This model cannot see {path.name} · F4 lists the models"
        attached = (f"{each.name} ({each.summary})" for each in self.attachments)
        names = ", ".join([*attached, *map(_name, mentioned)])
        if self.editing is not None:
            return f"Editing: Enter sends a new version, Esc gives up. {names}"
        return f"Attached: {names}{' · Esc removes' if self.attachments else ''}" if names else ""


def refuse_unseen_images(attached: Iterable[Attachment], model: ModelState | None) -> None:
    if image := _unseen_image(attached, model):
        raise OptionError(
            f"This model cannot see images such as {image.name}. F4 lists the models."
        )


def _unseen_image(attached: Iterable[Attachment], model: ModelState | None) -> Attachment | None:
    if not model or model.takes_images:
        return None
    return next((each for each in attached if each.image), None)


def _name(path: Path) -> str:
    return path.name or str(path)
