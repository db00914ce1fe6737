"""The message that the user is writing, apart from the text in the box."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from localspec import OptionError
from localspec_tui.chat import attachments, commands, ollama_commands
from localspec_tui.chat.message import Attachment, Message
from localspec_tui.chat.model_host import ModelState


@dataclass
class UnsentMessage:
    """An unsent message's attachments. `editing` is the position of the one that it replaces."""

    editing: int | None = None
    attachments: list[Attachment] = field(default_factory=list)

    def with_text(self, typed: str) -> Message:
        """The message as it would be sent now, with the files that the text mentions."""
        typed = ollama_commands.unquoted(typed)
        if typed.startswith("//") and commands.parse(typed[1:]):
            typed = typed[1:]
        mentioned = [attachments.attach(path) for path in attachments.mentioned(typed)]
        attached = [each for each in self.attachments if each not in mentioned] + mentioned
        return Message(0, None, "user", typed.rstrip(), attachments=attached)

    def summary(self, model: ModelState | None) -> str:
        """The line that stands above the box."""
        if image := _unseen_image(self.attachments, model):
            return f"This model cannot see {image.name} · F4 lists the models · Esc removes"
        names = ", ".join(f"{each.name} ({each.summary})" for each in self.attachments)
        if self.editing is not None:
            return f"Editing: Enter sends a new version, Esc gives up. {names}"
        return f"Attached: {names} · Esc removes" if names else ""


def refuse_unseen_images(attached: Iterable[Attachment], model: ModelState | None) -> None:
    if image := _unseen_image(attached, model):
        raise OptionError(
            f"This model cannot see images such as {image.name}. F4 lists the models."
        )


def _unseen_image(attached: Iterable[Attachment], model: ModelState | None) -> Attachment | None:
    if not model or model.takes_images:
        return None
    return next((each for each in attached if each.image), None)
