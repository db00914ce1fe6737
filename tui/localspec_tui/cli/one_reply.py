"""Prints the single reply of `run`, which may continue a saved chat or start one."""

import contextlib
from typing import Any

from localspec.api import internal
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import History
from localspec_tui.chat.message import Message
from localspec_tui.chat.passages import PassageChooser, no_progress
from localspec_tui.chat.prompt_cache import chat_label
from localspec_tui.chat.prompts import prompt_for
from localspec_tui.cli import replies, saved_chats
from localspec_tui.cli.job import Job
from localspec_tui.cli.loads import open_for
from localspec_tui.cli.output import print_json, tell


def print_reply(
    job: Job, asked: Message, chat: Chat | None, history: History | None, as_json: bool, stats: bool
) -> int:
    """Gives the exit status. The question follows the `chat`, and is saved only in a `history`.

    In place of a question, `asked` may be the chat's cut reply, which is then written further.
    """
    thread = chat.prompt() if chat else []
    earlier = [each for each in thread if each.role != "system" and each is not asked]
    is_new = bool(chat and not chat.id)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(open_for(job))
        summary = internal.summary_of(model)
        chooser = PassageChooser("on" if job.passages else "off")
        messages, notices = chooser.arrange(model, [*earlier, asked], job.options, no_progress)
        for notice in notices:
            tell(notice)
        prompt: Any = asked.content if job.raw else prompt_for(model, messages)
        # A chat's cached prompts must go when it is deleted, and unsaved text stays off the disk.
        label, keep = None if chat else "", None
        if chat and history:
            saving = saved_chats.saving(history, chat, asked, summary.reference, notices)
            keep = stack.enter_context(saving)
            assert chat.id
            label = chat_label(chat.id)
        has_files = any(each.documents for each in messages) and not job.passages
        with internal.attached_files.advising(replies.PASSAGES_ADVICE if has_files else ""):
            reply = replies.start(model, prompt, job.system, job.raw, job.options, label)
        if keep:
            keep(reply)
        if as_json:
            print_json(replies.as_dict(reply, notices) | ({"chat": chat.id} if chat else {}))
        else:
            replies.stream(reply, summary.notices, job.quiet)
        if fault := replies.fault(reply, job.options, model):
            tell(f"localspec: {fault}")
        elif reply.finish_reason == "length":
            flags = "--continue --passages" if job.passages else "--continue"
            advice = f" `localspec run {flags}` goes on with it." if history else ""
            tell(replies.cut_short(reply, job.options, model) + advice)
    if chat and history and is_new and not (job.quiet or history.unsaved):
        tell(f"Saved as chat {chat.id}.")
    if stats:
        tell(replies.usage(reply))
    return 1 if fault else 0
