"""A user of the chat, who works through Textual's Pilot."""

import asyncio
import contextlib
import time

import localspec
from localspec.api.model import engine_of
from localspec.api.remote.model import ConnectedModel
from localspec.settings.values import Defaults
from localspec_tui.chat.app import ChatApp


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot
        self.screen = app.conversation

    @property
    def sees(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def thread(self):
        return [message.content for message in self.screen.chat.thread]

    async def press(self, *keys):
        """Each key has had its effect, such as on the focus, before the next is pressed.

        Pilot alone goes on when the process uses little processor time, as it does on busy cores.
        """
        for key in keys:
            await self.pilot.press(key)
            await self._handled()

    async def _handled(self):
        """Waits until no message is queued. One that bubbles passes through several queues."""
        async with asyncio.timeout(60):
            while self.app.is_running and any(
                node.is_running and node.message_queue_size
                for screen in self.app.screen_stack
                for node in (self.app, *screen.walk_children(with_self=True))
            ):
                await asyncio.sleep(0.001)

    async def until(self, wanted):
        deadline = time.monotonic() + 60
        while not (wanted in self.sees if isinstance(wanted, str) else wanted()):
            assert time.monotonic() < deadline, f"waited for {wanted} in:\n{self.sees}"
            await asyncio.sleep(0.02)
        await self._handled()
        await self.pilot.pause()

    async def enter(self, text):
        self.screen.composer.put(text)
        await self.press("enter")

    async def ask(self, text):
        earlier = self.screen.stream
        await self.enter(text)
        await self.until(lambda: self.screen.stream is not earlier and not self.screen.busy)

    async def pause_after_typing(self, text):
        self.screen.composer.put(text)
        await self.pilot.pause()
        self.screen.read_ahead()
        await self.settled()

    async def open_sidebar(self):
        await self.press("f3")
        await self.until(lambda: self.screen.sidebar and self.screen.sidebar.has_focus_within)

    async def delete(self):
        deleted = self.screen.chat
        await self.enter("/delete")
        await self.until("for good")
        await self.press("down", "enter")
        await self.until(lambda: self.screen.chat is not deleted)
        await self.settled()

    async def settled(self):
        """Waits for all that the model has been asked to do, and for the screen to show it."""
        host = self.app.model_host

        def wait_for_the_engine():
            with contextlib.suppress(localspec.LocalspecError):
                if not isinstance(model := host._require_model(), ConnectedModel):
                    engine_of(model).thread.call(int)

        await self.pilot.pause()
        async with asyncio.timeout(60), host._request_lock:
            await host._call(wait_for_the_engine)
        await self.pilot.pause()


@contextlib.asynccontextmanager
async def chatting(model=None, resume=False, defaults=None, preset=None, **loading):
    flags = {"threads": 1} | loading
    app = ChatApp(defaults or Defaults(), model and str(model), resume, flags, preset)
    try:
        async with app.run_test(size=(80, 24)) as pilot:
            yield User(app, pilot)
    finally:
        assert app.model_host.stop(60)
        app.history.close()
