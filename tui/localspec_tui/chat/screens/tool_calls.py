"""Runs the tool calls of a reply, each once the user has agreed."""

import json
from collections.abc import Callable

from textual.app import App

from localspec import LocalspecError
from localspec.settings.writer import allow_tool
from localspec_tui.chat.app_protocol import AppProtocol
from localspec_tui.chat.message import Call
from localspec_tui.chat.screens.approval import ApprovalDialog


async def run_calls(
    calls: list[Call], chat_app: AppProtocol, app: App[None], changed: Callable[[], None]
) -> bool:
    """Tells whether the model should go on. `changed` is called when a call's state has."""
    for call in calls:
        try:
            if not await _run_call(call, chat_app, app, changed):
                return False
        finally:
            changed()
    return True


async def _run_call(
    call: Call, chat_app: AppProtocol, app: App[None], changed: Callable[[], None]
) -> bool:
    """Fills in the call's state and result, and tells whether the model should go on."""
    if call.state:  # It does not fit its tool, or it was settled before a stop.
        return True
    tool = chat_app.toolbox.tools.get(call.name) if chat_app.toolbox.on else None
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if tool is None or not isinstance(arguments, dict):
        problem = "The arguments are not a JSON object." if tool else "There is no such tool."
        call.state, call.result = "failed", problem
        return True
    server = tool.server
    if tool.name not in server.settings.allow:
        answer = await app.push_screen_wait(ApprovalDialog(tool, arguments))
        if answer is None:
            return False
        if answer == "no":
            call.state, call.result = "declined", "The user declined this call."
            return True
        if answer == "always":
            server.settings.allow.append(tool.name)
            if server.lasting:
                with chat_app.reporting():
                    allow_tool(server.name, tool.name)
    call.state, call.result = "running", "The call was stopped before it gave a result."
    changed()
    failed = True
    try:
        with chat_app.reporting():
            try:
                call.result, failed = await server.call(tool.name, arguments)
            except LocalspecError as error:
                call.result = str(error)
                raise
    finally:
        call.state = "failed" if failed else "done"
    return True
