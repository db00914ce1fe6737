"""The commands that change the load options and the request options."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import Collection
from typing import Any

from localspec import LocalspecError, ModelNotFoundError, OptionError
from localspec.options import EFFORTS, LoadOptions, declared, refuse_unknown
from localspec.settings.reader import read_defaults
from localspec.settings.values import (
    CHAT_OPTIONS,
    LOAD_NAMES,
    Preset,
    settings_path,
    typed_value,
    with_load_option,
)
from localspec.settings.writer import save_preset
from localspec_registry import library
from localspec_registry.library import catalog
from localspec_tui.chat import attachments, ollama_commands
from localspec_tui.chat.app_protocol import AppProtocol
from localspec_tui.chat.passages import MODES
from localspec_tui.chat.screens.conversation import ConversationScreen
from localspec_tui.chat.screens.dialogs import pick
from localspec_tui.chat.screens.settings import SettingsForm, as_typed

_SWITCH = {"on": "", "off": ""}
_SIZES = ("auto", *(str(1024 << power) for power in range(2, 8)))


def arguments(chat_app: AppProtocol, command: str) -> dict[str, str]:
    """The words that the menu offers after a command."""
    with contextlib.suppress(LocalspecError):
        match command:
            case "set":
                return {n: o.help for n, o in (CHAT_OPTIONS | declared(LoadOptions)).items()}
            case "think":
                return _SWITCH | dict.fromkeys(EFFORTS, "an effort, for models that take one")
            case "tools":
                return _SWITCH | {"add": "the servers of an mcp.json"}
            case "passages":
                return dict(MODES.items())
            case "readahead":
                return _SWITCH
            case "context":
                return dict.fromkeys(_SIZES, "")
            case "draft":
                return _drafts(chat_app)
            case "model":
                return {model.name: "" for model in library.scan().models}
            case "preset":
                return {name: each.model or "" for name, each in chat_app.defaults.presets.items()}
    return {}


async def settings(screen: ConversationScreen, _: str) -> None:
    loaded = screen.chat_app.loaded
    form = SettingsForm(screen.chat.settings, loaded.sampling if loaded else {})
    if changed := await screen.app.push_screen_wait(form):
        screen.configure(changed)


async def show(screen: ConversationScreen, _: str) -> None:
    def listed(options: dict[str, Any]) -> str:
        return ", ".join(f"{name} {as_typed(value)}" for name, value in options.items())

    loaded, own = screen.chat_app.loaded, screen.chat.settings
    recommended = loaded.sampling if loaded else {}
    rows = {
        "Model": f"{loaded.reference} on {loaded.device}" if loaded else "none",
        "Drafts": ", ".join(loaded.drafts if loaded else ()),
        "Context": f"up to {loaded.context:,} tokens" if loaded else "",
        "Load options": listed(screen.chat_app.load_options),
        "Set in this chat": listed(own.options),
        "Set by the model": listed({n: v for n, v in recommended.items() if n not in own.options}),
        "System prompt": own.system or "none",
    }
    screen.note("\n".join(f"{label}: {text}" for label, text in rows.items() if text))


async def system(screen: ConversationScreen, text: str) -> None:
    if not text:
        await settings(screen, "")
        return
    text = ollama_commands.unquoted(text)
    screen.configure(dataclasses.replace(screen.chat.settings, system=text), "system")
    screen.note("The system prompt of this chat is set.")


async def set_option(screen: ConversationScreen, words: str) -> None:
    if not words:
        await settings(screen, "")
        return
    name, value = [*re.split(r"\s*[ =]\s*", words, maxsplit=1), ""][:2]
    name = name.replace("-", "_")
    refuse_unknown([name], [*CHAT_OPTIONS, *LOAD_NAMES])
    if name in LOAD_NAMES:
        await _reload(screen, name, typed_value(value))
        return
    screen.configure(screen.chat.settings.with_typed(name, value), name)
    screen.note(f"{name} is now {value or 'the default'} in this chat.")


async def think(screen: ConversationScreen, word: str) -> None:
    now = screen.chat.settings.options.get("think", True)
    wanted = {"on": True, "off": False, "": not now}.get(word, word)
    screen.configure(screen.chat.settings.with_option("think", wanted), "think")
    loaded = screen.chat_app.loaded
    but = f", but {loaded.name} does not think" if wanted and loaded and not loaded.thinks else ""
    screen.note(f"Thinking is {word or ('on' if wanted else 'off')} in this chat{but}.")


async def models(screen: ConversationScreen, name: str) -> None:
    meant = await asyncio.to_thread(screen.chat_app.defaults.preset_meant_by, name or None)
    if meant:
        await preset(screen, name)
    elif name:
        await screen.chat_app.use(await asyncio.to_thread(_model_meant, name))
    else:
        await screen.chat_app.choose_model()


async def context(screen: ConversationScreen, size: str) -> None:
    now = f" It holds up to {loaded.context}." if (loaded := screen.chat_app.loaded) else ""
    question = f"How many tokens of context?{now}"
    if size := size or await pick(screen.app, question, dict.fromkeys(_SIZES, "")):
        thousands = re.fullmatch(r"(\d{1,5})k", size.lower())
        tokens = int(thousands[1]) * 1024 if thousands else typed_value(size)
        await _reload(screen, "context", tokens)


async def draft(screen: ConversationScreen, name: str) -> None:
    if name := name or await pick(screen.app, "Which draft?", _drafts(screen.chat_app)):
        if name not in ("auto", "none"):
            name = await asyncio.to_thread(_model_meant, name)
        await _reload(screen, "draft", name)


async def lora(screen: ConversationScreen, path: str) -> None:
    if not path:
        raise OptionError("Type /lora and an adapter's GGUF file, or /lora none.")
    await _reload(
        screen, "lora", None if path == "none" else str(attachments.path_of(path).absolute())
    )


async def preset(screen: ConversationScreen, words: str) -> None:
    chat_app = screen.chat_app
    first, _, name = words.partition(" ")
    if first == "save":
        if not (name := name.strip()):
            raise OptionError("Give the preset a name: /preset save NAME.")
        if not chat_app.loaded:
            raise OptionError("Wait until a model is loaded, since the preset names it.")
        own = screen.chat.settings
        present = Preset(chat_app.loaded.reference, own.system, own.options, chat_app.load_options)
        saved = save_preset(name, present)
        chat_app.defaults = dataclasses.replace(chat_app.defaults, presets=saved.presets)
        screen.note(f"Saved the preset {name} in {settings_path()}")
        return
    chat_app.defaults = dataclasses.replace(chat_app.defaults, presets=read_defaults().presets)
    if not chat_app.defaults.presets:
        raise OptionError("There are no presets yet. /preset save NAME makes one from this chat.")
    if name := words or await pick(screen.app, "Which preset?", arguments(chat_app, "preset")):
        name = _meant(name, chat_app.defaults.presets)
        chosen = chat_app.defaults.preset(name)
        screen.note(f"This chat now uses the preset {name}.")
        await chat_app.use_preset(chosen)


async def read_ahead(screen: ConversationScreen, word: str) -> None:
    chat_app = screen.chat_app
    chat_app.reads_ahead = _switch("readahead", word, not chat_app.reads_ahead)
    chat_app.model_host.stop_reading_ahead()
    screen.note(f"Reading ahead is {'on' if chat_app.reads_ahead else 'off'} in this window.")


async def passages(screen: ConversationScreen, word: str) -> None:
    chooser = screen.chat_app.model_host.passages
    if word:
        if not (chosen := [mode for mode in MODES if mode == word]):
            raise OptionError("Use /passages auto, /passages on or /passages off.")
        [chooser.mode] = chosen
    screen.note(f"Passages are {chooser.mode} in this window: {MODES[chooser.mode]}.")
    screen.prompt_changed()


async def _reload(screen: ConversationScreen, name: str, value: Any) -> None:
    """Reloads the model with one option changed. None means the default."""
    await screen.chat_app.begun()
    options = {key: each for key, each in screen.chat_app.load_options.items() if key != name}
    screen.chat_app.reload(options if value is None else with_load_option(options, name, value))
    screen.note(f"Reloading with {name} {'as by default' if value is None else value}.")


def _model_meant(typed: str) -> str:
    """A model's own name or path, or else the installed model whose name contains it."""
    if catalog.find(typed):
        return typed
    installed = library.scan()
    try:
        library.resolve(typed, installed)
    except ModelNotFoundError:
        return _meant(typed, [model.name for model in installed.models])
    except LocalspecError:  # The load reports it.
        pass
    return typed


def _meant(typed: str, names: Collection[str]) -> str:
    """The one name that contains what was typed, as the menu offers it."""
    matches = [name for name in names if typed.lower() in name.lower()]
    if typed in names or not matches:
        return typed
    if len(matches) > 1:
        raise OptionError(f"{typed} could mean {' or '.join(matches)}. Type more of the name.")
    return matches[0]


def _drafts(chat_app: AppProtocol) -> dict[str, str]:
    from localspec_tui.chat.screens.models import draft_choices

    if not chat_app.loaded:
        raise OptionError("Wait until a model is loaded, or type /draft NAME.")
    return draft_choices(library.resolve(chat_app.loaded.reference))


def _switch(command: str, word: str, otherwise: bool) -> bool:
    if word not in ("", *_SWITCH):
        raise OptionError(f"Type /{command} on or /{command} off.")
    return word == "on" if word else otherwise
