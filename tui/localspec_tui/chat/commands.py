"""The one table from which slash commands, keys, the menu, the palette and the help are made."""

import difflib
import re
from dataclasses import dataclass

from textual.binding import Binding

from localspec import OptionError


@dataclass(frozen=True)
class Command:
    """A slash command. `action` names a function in `actions/`, and `footer` labels its key."""

    name: str
    action: str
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


COMMANDS = {
    command.name: command
    for command in (
        Command("help", "show_help", "Keys and commands", key="f1", footer="help"),
        Command("new", "new", "Start a new chat", key="ctrl+n"),
        Command("sources", "sources", "Show speculation at work", key="f2", footer="speculation"),
        Command("chats", "chats", "Search and reopen chats", "[WORDS]", "f3", "chats"),
        Command("model", "models", "Switch or download models", "[NAME]", "f4", "models"),
        Command("settings", "settings", "This chat's settings", key="f5"),
        Command("show", "show", "Show the model and what is set"),
        Command("preset", "preset", "Use a preset, or save one", "[NAME|save NAME]"),
        Command("attach", "attach", "Attach a file, a folder or an image", "[PATH]"),
        Command("passages", "passages", "Search long files for each question", "[auto|on|off]"),
        Command("continue", "resume", "Go on with a reply that was cut"),
        Command("undo", "undo", "Take back your last message and its reply"),
        Command("think", "think", "Let the model reason first, or not", "[on|off|EFFORT]"),
        Command("context", "context", "Reload with another context size", "[TOKENS|auto]"),
        Command("draft", "draft", "Reload with another draft", "[NAME|auto|none]"),
        Command("lora", "lora", "Reload with a LoRA adapter", "PATH|none"),
        Command("tools", "tools", "List, switch or add MCP tools", "[on|off|add]"),
        Command("system", "system", "Set the system prompt", "[TEXT]"),
        Command("set", "set_option", "Set any option", "NAME VALUE"),
        Command("clear", "clear", "Start a new chat with these settings"),
        Command("regenerate", "regenerate", "Answer again", key="ctrl+r"),
        Command("edit", "edit", "Edit an earlier message", key="ctrl+g"),
        Command("versions", "versions", "Go back to another version"),
        Command("copy", "copy", "Copy the last reply", key="ctrl+o"),
        Command("code", "copy_code", "Copy one of its code blocks", "[N]"),
        Command("export", "export", "Save as Markdown or JSON", "[PATH]"),
        Command("race", "race", "Time the last prompt both ways"),
        Command("unfold", "unfold", "Fold or unfold reasoning and calls", key="ctrl+t"),
        Command("rename", "rename", "Rename this chat", "[TITLE]"),
        Command("delete", "delete", "Delete this chat"),
        Command("readahead", "read_ahead", "Read while you type", "[on|off]"),
        Command("theme", "theme", "Switch between dark and light"),
        Command("quit", "leave", "Quit", key="ctrl+q"),
    )
}
# Other names, which Ollama's users type.
ALIASES = {"?": "help", "bye": "quit", "exit": "quit", "list": "model", "load": "model"}


def bindings() -> list[Binding]:
    return [
        Binding(c.key, f"command('{c.name}')", c.summary, id=c.name)
        for c in COMMANDS.values()
        if c.key
    ]


def parse(text: str) -> tuple[str, str] | None:
    """A command's name and argument. A path such as /usr/bin is a message, not a command."""
    typed = re.fullmatch(r"/([a-z]+|\?)(?:\s+(.*))?", text.rstrip(), re.DOTALL | re.IGNORECASE)
    return (typed[1].lower(), typed[2] or "") if typed else None


def find(name: str) -> Command:
    """Finds a command by its name or an alias, or by a start that only one name has."""
    name = ALIASES.get(name, name)
    matches = [name] if name in COMMANDS else [each for each in COMMANDS if each.startswith(name)]
    if len(matches) == 1:
        return COMMANDS[matches[0]]
    near = " or /".join(matches or difflib.get_close_matches(name, COMMANDS, n=1))
    hint = f"Did you mean /{near}?" if near else "F1 lists them."
    raise OptionError(f"There is no command /{name}. {hint} Start with // to send it as text.")
