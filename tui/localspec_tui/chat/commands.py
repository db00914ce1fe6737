"""The one table from which slash commands, keys, the footer, the palette and the help are made."""

import difflib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from textual.binding import Binding

from localspec_tui.chat import actions
from localspec_tui.chat.history import Summary
from localspec_tui.chat.screens.help import Help

if TYPE_CHECKING:
    from localspec_tui.chat.screens.conversation import Conversation


@dataclass(frozen=True)
class Command:
    """`footer` is the label under which the key is shown there, if it is."""

    name: str
    action: Callable[["Conversation", str], Awaitable[None]]
    summary: str
    argument: str = ""
    key: str = ""
    footer: str = ""

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".strip()

    @property
    def description(self) -> str:
        return f"{self.summary} ({self.key.title()})" if self.key else self.summary


async def _help(screen: "Conversation", _: str) -> None:
    await screen.app.push_screen_wait(Help([(c.usage, c.description) for c in COMMANDS.values()]))


COMMANDS = {
    command.name: command
    for command in (
        Command("help", _help, "Keys and commands", key="f1", footer="Help"),
        Command("sources", actions.sources, "Colour tokens by source", key="f2", footer="Sources"),
        Command("chats", actions.chats, "Search and reopen chats", "[WORDS]", "f3", "Chats"),
        Command("model", actions.models, "Switch or download models", "[NAME]", "f4", "Models"),
        Command("settings", actions.settings, "This chat's settings", key="f5", footer="Settings"),
        Command("new", actions.new, "Start a new chat", key="ctrl+n", footer="New"),
        Command("regenerate", actions.regenerate, "Answer again", key="ctrl+r"),
        Command("edit", actions.edit, "Edit an earlier message", key="ctrl+g"),
        Command("versions", actions.versions, "Go back to another version"),
        Command("copy", actions.copy, "Copy the last reply", key="ctrl+o"),
        Command("code", actions.copy_code, "Copy one of its code blocks", "[N]"),
        Command("attach", actions.attach, "Attach a text file", "[PATH]"),
        Command("export", actions.export, "Save as Markdown or JSON", "[PATH]"),
        Command("race", actions.race, "Time the last prompt both ways"),
        Command("system", actions.system, "Set the system prompt", "[TEXT]"),
        Command("set", actions.set_option, "Set an option", "NAME VALUE"),
        Command("unfold", actions.unfold, "Fold or unfold reasoning", key="ctrl+t"),
        Command("rename", actions.rename, "Rename this chat", "[TITLE]"),
        Command("delete", actions.delete, "Delete this chat"),
        Command("readahead", actions.read_ahead, "Read while you type", "[on|off]"),
        Command("theme", actions.theme, "Switch between dark and light"),
        Command("quit", actions.leave, "Quit", key="ctrl+q"),
    )
}


def bindings() -> list[Binding]:
    return [
        Binding(c.key, f"command('{c.name}')", c.footer or c.summary, bool(c.footer), id=c.name)
        for c in COMMANDS.values()
        if c.key
    ]


def parse(text: str) -> tuple[str, str] | None:
    """A command's name and argument. A path such as /usr/bin is a message, not a command."""
    typed = re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", text.rstrip(), re.DOTALL | re.IGNORECASE)
    return (typed[1].lower(), typed[2] or "") if typed else None


def run(screen: "Conversation", name: str, argument: str) -> None:
    matches = (
        [name] if name in COMMANDS else [known for known in COMMANDS if known.startswith(name)]
    )
    if len(matches) == 1:
        _start(screen, COMMANDS[matches[0]].action(screen, argument))
        return
    near = " or /".join(matches or difflib.get_close_matches(name, COMMANDS, n=1))
    hint = f"Did you mean /{near}?" if near else "F1 lists them."
    screen.note(
        f"There is no command /{name}. {hint} Start with // to send it as text.", error=True
    )


def on_chat(screen: "Conversation", action: str, chat: Summary) -> None:
    by_name: dict[str, Callable[[Conversation, Summary], Awaitable[None]]] = {
        "open": actions.open_chat,
        "rename": actions.rename_chat,
        "delete": actions.delete_chat,
    }
    _start(screen, by_name[action](screen, chat))


def _start(screen: "Conversation", action: Awaitable[None]) -> None:
    async def reported() -> None:
        with screen.owner.reporting():
            await action
        screen.show_status()

    screen.run_worker(reported())
