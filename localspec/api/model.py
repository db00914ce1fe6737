"""A loaded model: the object that programs talk to."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack

from localspec.api.attached_files import AttachedFiles, Files, advising
from localspec.api.conversation import Conversation
from localspec.api.embeddings import Embeddings, Scores, Texts, embeddings_of
from localspec.api.reply import Reply
from localspec.errors import ClosedError, OptionError
from localspec.options import RequestOptions, request_options
from localspec.text.input.messages import Message, Prompt, messages_of, with_images

if TYPE_CHECKING:
    from localspec.engine.core import EngineCore
    from localspec.text.input.processor import InputProcessor
    from localspec.text.output.encoded import EncodedPrompt
    from localspec_registry.library import LocalModel


@dataclass(frozen=True)
class ModelSummary:
    """What the chat and `run` need of a model, beyond its public members.

    `reference` loads it again from any folder, `sampling` has the options that its files recommend,
    and `notices` are those of its load. Only a server's model has `server_keywords`, of its load.
    """

    reference: str
    sampling: RequestOptions
    notices: tuple[str, ...]
    server_keywords: Mapping[str, Any] | None = None


class Model:
    """A target with its drafts, made by `load` or `connect`. Threads and tasks may share it."""

    def __init__(self, engine: "EngineCore") -> None:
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
        """The most tokens that a prompt and its reply can have together, once it has grown."""
        return self._engine.review_context()

    @property
    def device(self) -> str:
        """Where the target runs, in words."""
        return self._engine.plan.target.where

    @property
    def capabilities(self) -> frozenset[str]:
        """Which of `tools`, `thinking`, `infill` and `images` the model has."""
        engine = self._open()
        return engine.prompts.capabilities | ({"images"} if engine.multimodal.available else set())

    def chat(
        self,
        prompt: Prompt,
        system: str | None = None,
        *,
        files: Files | None = None,
        passages: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """Answers a message, or a list of messages with `role` and `content`.

        `files` are documents and folders for the user's last message. With `passages` the model
        gets only the parts of them that fit that message, and the reply's notices say which.
        """
        messages, checked = self._checked(prompt, system, options)
        attached = AttachedFiles.of(self, messages, files, passages)
        with advising(attached.advice):
            return self._chat(attached.messages, checked)._told(attached.notices)

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        special: bool = False,
        suffix: str | None = None,
        files: Mapping[str, str] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """Continues raw text or token ids, with no chat template.

        `special` reads the spellings of control tokens as those tokens. With a `suffix` it writes
        what goes between the two, having read `files`, which maps other files' names to their text.
        """
        checked = request_options(self._summary().sampling | options)
        if checked["tools"] or checked["images"]:
            raise OptionError("Tools and images need the chat template. Use chat.")
        return self._complete(prompt, special, suffix, files, checked)

    def conversation(
        self,
        system: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] = (),
        **options: Unpack[RequestOptions],
    ) -> Conversation:
        """A chat that remembers its turns, and goes on from `messages` if they are given.

        The options are the defaults of each `send`.
        """
        self._summary()
        return Conversation(self, system, messages, options)

    def embed(self, texts: Texts, truncate: bool = False) -> Embeddings:
        """A unit vector for each text. One that is too long is refused, or cut with `truncate`."""
        return embeddings_of(self._open().pooling_runner, texts, truncate)

    def rerank(self, query: str, documents: Sequence[str], truncate: bool = False) -> Scores:
        """A reranker's score from 0 to 1 for each document, in their order. Higher is better."""
        self._open()
        raise OptionError(
            f"{self.name} is not a reranker. Choose one, such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2."
        )

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        """The ids of a text, with no BOS. Control tokens' spellings stay text unless `special`."""
        return self._open().prompts.tokenize(text, special)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, with control tokens spelled out."""
        return self._open().prompts.detokenize(ids)

    def cost_curve(self) -> list[float]:
        """The measured seconds of a forward pass of 1, 2, 3, ... tokens, at the present length."""
        engine = self._open()
        return list(engine.spec_controller.curve.times(engine.length))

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

    def _checked(
        self, prompt: Prompt, system: str | None, options: Mapping[str, Any]
    ) -> tuple[list[Message], RequestOptions]:
        """A chat's messages with the files that its options name, and the other options."""
        checked = request_options({**self._summary().sampling, **options})
        messages = with_images(messages_of(prompt, system), checked["images"])
        return messages, checked | {"images": None}

    # All that follows needs the engine. A server's model sends the first four to the server.

    def _summary(self) -> ModelSummary:
        engine = self._open()
        return ModelSummary(
            reference_of(engine.plan.target.model), engine.sampling, tuple(engine.plan.notes)
        )

    def _chat(
        self,
        messages: list[Message],
        options: RequestOptions,
        label: str | None = "",
        prefill_only: bool = False,
    ) -> Reply:
        prompt = self._prompts().chat(messages, options["max_tokens"], options)
        if prefill_only:
            prompt, options = replace(prompt, grammar=None, parser_params=None), request_options({})
        return self._reply(prompt, options, label, prefill_only)

    def _complete(
        self,
        prompt: str | Sequence[int],
        special: bool,
        suffix: str | None,
        files: Mapping[str, str] | None,
        options: RequestOptions,
    ) -> Reply:
        prompts = self._prompts()
        if suffix is None and not files:
            return self._reply(prompts.raw(prompt, special), options)
        return self._reply(prompts.infill(prompt, suffix or "", files or {}, options), options)

    def _discard(self, label: str | None) -> None:
        if label is None:
            self._open().forget()
        else:
            self._open().discard(label)

    def _open(self) -> "EngineCore":
        if self._engine.thread.closed:
            raise ClosedError
        return self._engine

    def _prompts(self) -> "InputProcessor":
        engine = self._open()
        engine.review_context()
        return engine.prompts

    def _reply(
        self,
        prompt: "EncodedPrompt",
        options: RequestOptions,
        label: str | None = "",
        prefill_only: bool = False,
    ) -> Reply:
        from localspec.engine.output_processor import OutputProcessor

        processor = OutputProcessor(self._engine, prompt, options, not prefill_only, label=label)
        return Reply(processor, keep_alive=self, schema=options["json_schema"])


def reference_of(file: "LocalModel") -> str:
    return str(file.path) if file.origin == "path" else file.name


def engine_of(model: Model) -> "EngineCore":
    """The model's engine, for localspec's own tools and tests. It is not public."""
    return model._open()
