"""The commands that act on chats and on the screen."""

from textual.widgets import Input

from localspec import OptionError
from localspec_tui.chat import attachments
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.commands import COMMANDS
from localspec_tui.chat.export import export as write_export
from localspec_tui.chat.export import unused_name
from localspec_tui.chat.history import ChatSummary
from localspec_tui.chat.markdown.syntax import code_blocks
from localspec_tui.chat.message import Message
from localspec_tui.chat.screens.conversation import ConversationScreen
from localspec_tui.chat.screens.dialogs import ChoiceDialog, TextDialog
from localspec_tui.chat.screens.help import HelpDialog
from localspec_tui.chat.screens.race import RaceScreen
from localspec_tui.chat.widgets.panel import Panel
from localspec_tui.chat.widgets.sidebar import Sidebar

_EMPTY = "This chat is empty. Send a message first."


async def show_help(screen: ConversationScreen, _: str) -> None:
    await screen.app.push_screen_wait(
        HelpDialog([(c.usage, c.description) for c in COMMANDS.values()])
    )


async def new(screen: ConversationScreen, _: str) -> None:
    screen.open(screen.chat_app.new_chat())


async def clear(screen: ConversationScreen, _: str) -> None:
    screen.open(Chat(screen.chat_app.history, screen.chat.settings))


async def chats(screen: ConversationScreen, words: str) -> None:
    if (sidebar := screen.sidebar) and not words:
        screen.sidebar = None
        screen.composer.focus()
        await sidebar.remove()
        return
    if not sidebar:
        sidebar = screen.sidebar = Sidebar(screen.chat_app)
        await screen.mount(sidebar, before=0)
    sidebar.query_one(Input).focus().value = words
    sidebar.list_chats()


async def open_chat(screen: ConversationScreen, chosen: ChatSummary) -> None:
    found = chosen.snippet.message if chosen.snippet else None
    if not (screen.busy and chosen.id == screen.chat.id):
        screen.stop()
        screen.open(Chat.reopen(screen.chat_app.history, chosen.id, found))
    await chats(screen, "")
    if found:  # The transcript is first laid out for its width without the list.
        screen.call_after_refresh(screen.reveal, found)


async def rename_chat(screen: ConversationScreen, chosen: ChatSummary, title: str = "") -> None:
    if answer := await _given_or_asked(screen, title, TextDialog("Title", chosen.title)):
        screen.chat_app.history.rename(chosen.id, answer)
        if chosen.id == screen.chat.id:
            screen.chat.title = answer
        if screen.sidebar:
            screen.sidebar.list_chats()


async def delete_chat(screen: ConversationScreen, chosen: ChatSummary) -> None:
    question = ChoiceDialog(f"Delete “{chosen.title}” for good?", ["Keep it", "Delete it"])
    if await screen.app.push_screen_wait(question):
        if chosen.id == screen.chat.id:
            await new(screen, "")
        history = screen.chat_app.history
        with screen.chat_app.reporting():
            history.delete(chosen.id)
        screen.chat_app.model_host.discard(chosen.id)
        screen.composer.recall_only(history.recent_prompts())
        if screen.sidebar:
            screen.sidebar.list_chats()


async def rename(screen: ConversationScreen, title: str) -> None:
    await rename_chat(screen, _summary(screen), title)


async def delete(screen: ConversationScreen, _: str) -> None:
    await delete_chat(screen, _summary(screen))


async def regenerate(screen: ConversationScreen, _: str) -> None:
    position = _last(screen, "user") + 1
    screen.stop()
    screen.answer(position)


async def resume(screen: ConversationScreen, _: str) -> None:
    _last(screen, "user")
    if screen.busy:
        screen.notify("The reply is still under way.")
    else:
        screen.resume()


async def undo(screen: ConversationScreen, _: str) -> None:
    position = _last(screen, "user")
    screen.stop()
    ran = any(call.state == "done" for m in screen.chat.thread[position:] for call in m.calls)
    screen.chat.take_back(position)
    screen.thread_changed()
    tools = " What the tools did is not undone." if ran else ""
    screen.note(f"Took back your last message and its reply. /versions brings them back.{tools}")


async def edit(screen: ConversationScreen, _: str) -> None:
    _last(screen, "user")
    asked = [(at, m.content) for at, m in enumerate(screen.chat.thread) if m.role == "user"]
    question = ChoiceDialog("Edit which message?", [text for _, text in asked], len(asked) - 1)
    if (picked := await screen.app.push_screen_wait(question)) is not None:
        screen.stop()
        screen.composer.sent()  # Up brings back what was being typed.
        screen.unsent.editing, text = asked[picked]
        screen.unsent.attachments = list(screen.chat.thread[screen.unsent.editing].attachments)
        screen.composer.put(text)


async def versions(screen: ConversationScreen, _: str) -> None:
    chat = screen.chat
    others = [
        (at, number, version)
        for at, message in enumerate(chat.thread)
        for number, version in enumerate(chat.versions(message), start=1)
        if version is not message
    ]
    others += [(len(chat.thread), *each) for each in enumerate(chat.taken_back(), start=1)]
    if not others:
        raise OptionError("There are no other versions. /edit, /regenerate and /undo make them.")
    labels = [
        f"{_place(chat.thread[:at], version)}, version {number}: {version.content}"
        for at, number, version in others
    ]
    question = ChoiceDialog("Show which version?", labels, len(others) - 1)
    if (picked := await screen.app.push_screen_wait(question)) is not None:
        screen.stop()
        chat.show_version(others[picked][0], others[picked][2])
        screen.thread_changed()


async def copy(screen: ConversationScreen, _: str) -> None:
    screen.app.copy_to_clipboard(screen.chat.thread[_last(screen, "assistant")].content)
    screen.notify("Copied the reply.")


async def copy_code(screen: ConversationScreen, number: str) -> None:
    blocks = code_blocks(screen.chat.thread[_last(screen, "assistant")].content)
    if not blocks:
        raise OptionError("The last reply has no code block. /copy takes all of it.")
    picked: int | None = 0
    if number:
        if not (number.isdecimal() and 1 <= int(number) <= len(blocks)):
            raise OptionError(f"Give a block's number from 1 to {len(blocks)}.")
        picked = int(number) - 1
    elif len(blocks) > 1:
        picked = await screen.app.push_screen_wait(ChoiceDialog("Copy which block?", blocks))
    if picked is not None:
        screen.app.copy_to_clipboard(blocks[picked])
        screen.notify("Copied the code.")


async def attach(screen: ConversationScreen, path: str) -> None:
    if answer := await _given_or_asked(screen, path, TextDialog("Attach which file or folder?")):
        reading = screen.unsent.attach(attachments.path_of(answer), screen.chat_app.loaded)
        screen.show_status()
        await reading
        screen.read_ahead()


async def export(screen: ConversationScreen, path: str) -> None:
    name = unused_name(_summary(screen).title)
    question = TextDialog("Export to which file (.md or .json)?", name)
    if answer := await _given_or_asked(screen, path, question):
        write_export(screen.chat, file := attachments.path_of(answer))
        screen.note(f"Exported to {file.absolute()}")


async def sources(screen: ConversationScreen, _: str) -> None:
    if panel := screen.panel:
        screen.panel = None
        await panel.remove()
    elif not screen.query(Panel):
        await screen.mount(panel := Panel())
        screen.panel = panel
    screen.transcript.colour_by_source(bool(screen.panel))


async def race(screen: ConversationScreen, _: str) -> None:
    prompt = screen.chat.prompt(_last(screen, "user") + 1)
    screen.stop()
    await screen.chat_app.begun()
    await screen.app.push_screen_wait(
        RaceScreen(screen.chat_app.model_host, screen.chat.id, prompt, screen.chat.settings.options)
    )


async def unfold(screen: ConversationScreen, _: str) -> None:
    screen.transcript.toggle_folds()


async def theme(screen: ConversationScreen, _: str) -> None:
    screen.app.theme = "localspec-light" if screen.app.current_theme.dark else "localspec-dark"


async def leave(screen: ConversationScreen, _: str) -> None:
    screen.app.exit()


async def _given_or_asked(
    screen: ConversationScreen, given: str, question: TextDialog
) -> str | None:
    if given:
        return given
    return await screen.app.push_screen_wait(question)


def _place(before: list[Message], message: Message) -> str:
    """A reply has the number of its question."""
    asked = sum(each.role == "user" for each in (*before, message))
    return f"{'Question' if message.role == 'user' else 'Reply'} {asked}"


def _last(screen: ConversationScreen, role: str) -> int:
    position = screen.chat.last_position(role)
    if position is None:
        raise OptionError(_EMPTY)
    return position


def _summary(screen: ConversationScreen) -> ChatSummary:
    if screen.chat.id is None:
        raise OptionError(_EMPTY)
    return ChatSummary(screen.chat.id, screen.chat.title, 0.0)
