"""A message of a chat, with what is attached to it and the tools that it calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.api import internal

_NOT_RUN = "This call was not run."


@dataclass(frozen=True)
class Attachment:
    """A file, folder or image. `texts` maps files' names to their text; `image` is a data: URL.

    `notices` say what was guessed or could not be read. `units` has the `Document.unit` of each
    file that is not counted in lines.
    """

    name: str
    summary: str
    texts: dict[str, str] = field(default_factory=dict)
    image: str = ""
    notices: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, name: str, summary: str, documents: Sequence[internal.Document], notices: Sequence[str]
    ) -> "Attachment":
        texts = {each.name: each.text for each in documents}
        units = {each.name: each.unit for each in documents if each.unit != "line"}
        return cls(name, summary, texts, notices=list(notices), units=units)

    @classmethod
    def of_file(cls, document: internal.Document) -> "Attachment":
        return cls.of(document.name, document.length, [document], document.notices)


@dataclass
class Call:
    """A tool call. `state` is empty, and then `running`, `done`, `failed` or `declined`."""

    id: str
    name: str
    arguments: str = ""
    state: str = ""
    result: str = ""

    @property
    def answer(self) -> str:
        """The result that the model is given."""
        if self.state == "failed" and not self.result.startswith("Error"):
            return f"Error: {self.result}"
        return self.result or _NOT_RUN


@dataclass(eq=False)
class Message:
    """A message. `model` wrote a reply, and is empty if none took it up or version 1 saved it.

    A reply's `notices` say which passages of the files its model got, unless it got them whole.
    `stored` has the content, reasoning and calls of its row as this window last read or wrote them.
    """

    id: int
    parent: int | None
    role: str
    content: str
    reasoning: str = ""
    finish: str = ""
    usage: str = ""
    model: str = ""
    attachments: list[Attachment] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    stored: tuple[str, str, str] | None = None

    @property
    def documents(self) -> list[internal.Document]:
        return [
            internal.Document(name, text, each.units.get(name, "line"))
            for each in self.attachments
            for name, text in each.texts.items()
        ]

    @property
    def refused(self) -> bool:
        """Whether this is a reply that never began, so that its question is not asked again."""
        empty = not (self.content or self.reasoning or self.calls)
        return self.role == "assistant" and empty and self.finish in ("", "error", "unsent")

    @property
    def cut(self) -> bool:
        """Whether this is a reply that the model did not end itself."""
        return self.role == "assistant" and self.finish not in ("stop", "tool_calls")

    def text(self, with_images: bool = False) -> str:
        """The text with its files. Unless its images go along, their names stand in for them."""
        files = [document.fenced() for document in self.documents]
        images = [f"[Image: {a.name}]" for a in self.attachments if a.image and not with_images]
        return "\n\n".join(filter(None, [*images, *files, self.content]))

    def for_prompt(self, with_images: bool) -> list[dict[str, Any]]:
        """The message as `Model.chat` takes it, and then a result for each of its calls."""
        own: dict[str, Any] = {"role": self.role, "content": self.text(with_images)}
        if with_images and (urls := [each.image for each in self.attachments if each.image]):
            images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            own["content"] = [*images, {"type": "text", "text": own["content"]}]
        if self.calls:
            own["reasoning_content"] = self.reasoning
            own["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    # An invalid call may lack the name that a prompt's call must have.
                    "function": {"name": c.name or "unnamed", "arguments": c.arguments},
                }
                for c in self.calls
            ]
        results = [{"role": "tool", "tool_call_id": c.id, "content": c.answer} for c in self.calls]
        return [own, *results]
