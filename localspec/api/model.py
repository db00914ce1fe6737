"""A loaded model: the object that programs talk to."""

import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Self, Unpack

from localspec.api.conversation import Conversation
from localspec.api.reply import Reply
from localspec.errors import ClosedError
from localspec.options import RequestOptions, request_options
from localspec.text.messages import Prompt, messages_of

if TYPE_CHECKING:
    from localspec.engine.engine import Engine
    from localspec.text.prompts import EncodedPrompt


class Model:
    """A target with its drafts, made by `load`. Threads and tasks may share it."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        weakref.finalize(self, engine.close)

    @property
    def name(self) -> str:
        """The target's full name."""
        return self._engine.plan.target.model.name

    @property
    def drafts(self) -> list[str]:
        """The names of the draft models, from the largest to the smallest."""
        return [draft.name for draft in self._engine.drafts]

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._engine.target.size

    @property
    def device(self) -> str:
        """Where the target runs, in words."""
        return self._engine.plan.target.where

    def chat(
        self, prompt: Prompt, system: str | None = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        """Answers a message, or a list of messages with `role` and `content`."""
        checked = request_options(self._engine.sampling | options)
        encoded = self._open().prompts.chat(messages_of(prompt, system), checked["max_tokens"])
        return self._reply(encoded, checked)

    def complete(self, prompt: str, **options: Unpack[RequestOptions]) -> Reply:
        """Continues raw text, with no chat template."""
        checked = request_options(self._engine.sampling | options)
        return self._reply(self._open().prompts.raw(prompt), checked)

    def conversation(
        self, system: str | None = None, **options: Unpack[RequestOptions]
    ) -> Conversation:
        """A chat that remembers its turns. The options are the defaults of each `send`."""
        self._open()
        return Conversation(self.chat, system, options)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, with no BOS. The spellings of control tokens stay text."""
        return self._open().prompts.tokenize(text)

    def cost_curve(self) -> list[float]:
        """The measured seconds of a target pass of 1, 2, 3, ... rows, at the present length."""
        engine = self._open()
        return list(engine.speculator.curve.times(engine.scheduler.length))

    def close(self) -> None:
        """Saves long prompts and frees the memory. Unfinished replies raise `ClosedError`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _open(self) -> "Engine":
        if self._engine.worker.closed:
            raise ClosedError
        return self._engine

    def _reply(self, prompt: "EncodedPrompt", options: RequestOptions) -> Reply:
        from localspec.engine.generation import Generation

        return Reply(Generation(self._engine, prompt, options), keep_alive=self)


def engine_of(model: Model) -> "Engine":
    """For localspec's own front ends and benchmarks; not part of the public interface."""
    return model._open()


def read_ahead(model: Model, messages: Prompt, max_tokens: int | None) -> Reply:
    """A reply without tokens, which leaves the prompt in the contexts. Not public either."""
    from localspec.engine.generation import Generation

    engine = model._open()
    prompt = engine.prompts.chat(messages_of(messages, None), max_tokens)
    return Reply(Generation(engine, prompt, request_options({}), writes=False), keep_alive=model)
