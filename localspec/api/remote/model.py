"""A model that the user's server holds."""

import contextlib
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from localspec.api.embeddings import Embeddings, Scores, Texts
from localspec.api.model import Model, ModelSummary
from localspec.api.remote.connection import RemoteCall, ServerConnection
from localspec.api.remote.wire import ModelFacts
from localspec.api.reply import Reply
from localspec.errors import ClosedError, ServerError
from localspec.events import Event, Finish
from localspec.options import RequestOptions
from localspec.text.input.messages import Message
from localspec.text.tools import json_schema, tool_set


class ConnectedModel(Model):
    """A model that `connect` makes. Files are read here, and functions stay here."""

    def __init__(self, connection: ServerConnection, facts: ModelFacts) -> None:
        self.connection, self._facts = connection, facts
        weakref.finalize(self, connection.hang_up)

    @property
    def name(self) -> str:
        return self._facts.name

    @property
    def drafts(self) -> list[str]:
        return list(self._latest().drafts)

    @property
    def context(self) -> int:
        return self._latest().context

    @property
    def device(self) -> str:
        return self._latest().device

    @property
    def capabilities(self) -> frozenset[str]:
        return self._unless_closed().capabilities

    def embed(self, texts: Texts, truncate: bool = False) -> Embeddings:
        return cast(Embeddings, self._call("embed", texts, truncate))

    def rerank(self, query: str, documents: Sequence[str], truncate: bool = False) -> Scores:
        return cast(Scores, self._call("rerank", query, documents, truncate))

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        return list(self._call("tokenize", text, special))

    def detokenize(self, ids: Sequence[int]) -> str:
        return str(self._call("detokenize", ids))

    def cost_curve(self) -> list[float]:
        self._unless_closed()
        return list(self._latest().cost_curve or self._call("cost_curve"))

    def close(self) -> None:
        self.connection.close()

    def _summary(self) -> ModelSummary:
        # A model that has none gives its error.
        return self._unless_closed().summary or cast(ModelSummary, self._call("_summary"))

    def _chat(
        self,
        messages: list[Message],
        options: RequestOptions,
        label: str | None = "",
        prefill_only: bool = False,
    ) -> Reply:
        call = self.connection.start("chat", messages, _described(options), label, prefill_only)
        return Reply(RemoteEvents(call), self, options["json_schema"])

    def _complete(
        self,
        prompt: str | Sequence[int],
        special: bool,
        suffix: str | None,
        files: Mapping[str, str] | None,
        options: RequestOptions,
    ) -> Reply:
        arguments = prompt, special, suffix, files, _described(options)
        call = self.connection.start("complete", *arguments)
        return Reply(RemoteEvents(call), self, options["json_schema"])

    def _discard(self, label: str | None) -> None:
        self.connection.start("discard", label)

    def _call(self, member: str, *arguments: object) -> Any:
        return self.connection.start("call", member, *arguments).wait()

    def _latest(self) -> ModelFacts:
        """The last facts stay while the server does not have the model in memory, or is gone."""
        with contextlib.suppress(ClosedError, ServerError):
            self._facts = self.connection.start("facts").wait() or self._facts
        return self._facts

    def _unless_closed(self) -> ModelFacts:
        if self.connection.closed:
            self.connection.require_open()
        return self._facts


class RemoteEvents:
    """The events of a server's reply. Each step is asked for when its reader wants it.

    The server's own queue lets the model run ahead, so the reply pauses and ends where it would in
    this process.
    """

    def __init__(self, call: RemoteCall) -> None:
        self.stats, self.dropped = call.wait()
        self.cancelled = self._asked = False
        self._call = call

    def poll(self) -> list[Event]:
        if not self._call.has_answer():
            if not self._asked:
                self._call.read()
                self._asked = True
            return []
        self._asked = False
        # There is no answer for a reply whose end was lost to Ctrl+C.
        events, self.stats = self._call.take() or ([Finish("cancelled", self.stats)], self.stats)
        return list(events)

    def call_on_change(self, callback: Callable[[], object]) -> None:
        self._call.call_on_change(callback)

    def cancel(self) -> None:
        self.cancelled = True
        self._call.cancel()


def _described(options: RequestOptions) -> RequestOptions:
    """The options, with schemas in the place of functions and Pydantic models."""
    schema = options["json_schema"]
    described = options.copy()
    described["tools"] = options["tools"] and list(map(tool_set.schema_of, options["tools"]))
    described["json_schema"] = None if schema is None else json.loads(json_schema.as_json(schema))
    return described
