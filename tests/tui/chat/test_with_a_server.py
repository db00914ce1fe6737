"""The chat, while the user's server runs."""

import string

import localspec
from localspec.api import internal
from localspec.settings.values import Defaults
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.reply_stream import ReplyStream
from tests.support.chatting import chatting
from tests.support.own_server import own_server, server_process
from tests.support.texts import finished, noise


def seen(user):
    return " ".join(user.sees.split())


async def test_it_uses_the_servers_model_and_reads_ahead_there(says):
    path, text = says("ok"), noise(200)
    with own_server() as (pool, _):
        async with chatting(path) as user:
            await user.until("server, CPU")
            await user.pause_after_typing(text)
            await user.ask(text)
            assert (user.thread, len(pool.entries)) == ([text, "ok"], 1)
            assert user.screen.stream.stats.cached_tokens > 200
            await user.delete()
        with localspec.connect(path) as model:
            assert finished(internal.prefill(model, text)).stats.cached_tokens < 30


async def test_it_says_how_its_options_differ(says):
    with own_server(context=256):
        async with chatting(says("ok"), defaults=Defaults(load={"context": 300})) as user:
            await user.until(lambda: "The server's model is used, which has" in seen(user))
            assert user.app.loaded.context == 256
            await user.enter("/context 400")
            await user.until(lambda: "instead of 400, so it uses another copy" in seen(user))
            assert (user.app.loaded.context, user.app.loaded.in_server) == (400, True)


async def test_killing_the_server_during_a_reply_loses_nothing(says, monkeypatch):
    path, take = says(*string.ascii_lowercase), ReplyStream._take

    def killing(stream, event):
        take(stream, event)
        if event == localspec.Text("e"):
            server.kill()
            server.wait()

    monkeypatch.setattr(ReplyStream, "_take", killing)
    with server_process() as server:
        async with chatting(path) as user:
            await user.until("server, CPU")
            await user.ask("Hi")
            [_, reply] = Chat.reopen(user.app.history, user.screen.chat.id).thread
            assert (reply.content, reply.finish) == (string.ascii_lowercase, "stop")
            assert "The server has stopped, so the model is loaded again." in seen(user)
            await user.ask("Again")
            assert (user.thread[3], user.app.loaded.in_server) == (string.ascii_lowercase, False)


async def test_a_narrow_status_line_leaves_out_whole_keys(says):
    async with chatting(says("a")) as user:
        await user.until("F4 models")
        await user.pilot.resize_terminal(60, 24)
        await user.until(
            lambda: "F3 chats" in user.sees.split("\n")[-1] and "F4 m" not in user.sees
        )
