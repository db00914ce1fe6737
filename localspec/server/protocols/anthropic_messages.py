"""The messages and tools of Anthropic's API."""

import base64
import contextlib
import json
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from localspec.server.bodies import Items, Json, Parts, RequestObject, Tagged, unsupported
from localspec.server.messages import (
    ContentPart,
    TextPart,
    ToolFields,
    content_of,
    file_part,
    inline_image_part,
    tool_call,
    tool_definition,
    tools_part,
    translate_parts,
    unreadable_note,
)

# Starts a signature that holds the reasoning itself, for a client that does not want to see it.
_SIGNED = "localspec:"


def signature_of(reasoning: str) -> str:
    return _SIGNED + base64.b64encode(reasoning.encode(errors="replace")).decode()


class _FoundTool(TextPart):
    """A tool that a search has found."""

    type: Literal["tool_reference"]  # type: ignore[assignment]
    text: str = Field(alias="tool_name")


class _BlockSource(RequestObject):
    type: str
    data: str = ""
    content: "Parts[Tagged[TextPart | _ImageBlock]]" = Field(default_factory=list)


class _Transformations(RequestObject):
    neutral = RequestObject.neutral | {"oversized_image": ("downsize",)}


class _ImageBlock(ContentPart):
    type: Literal["image"]
    source: _BlockSource
    transformations: _Transformations | None = None

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        if self.source.type == "base64":
            yield inline_image_part(self.source.data)
        elif from_tool:
            yield unreadable_note("an image")
        else:
            raise unsupported("source", f" of type {self.source.type} for an image, only base64")


class _Citations(RequestObject):
    enabled: bool = False

    def require_off(self, from_tool: bool) -> None:
        """No model gives any. A tool's result is taken all the same, so that its agent goes on."""
        if self.enabled and not from_tool:
            raise unsupported("enabled", " for citations")


class _DocumentBlock(ContentPart):
    type: Literal["document"]
    source: _BlockSource
    title: str = ""
    context: str = ""
    citations: _Citations = _Citations()

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        self.citations.require_off(from_tool)
        if self.source.type == "base64":
            yield from filter(None, (self.context, file_part(self.title, self.source.data)))
            return
        yield from filter(None, (self.title, self.context))
        if self.source.type == "text":
            yield self.source.data
        elif self.source.type == "content":
            yield from translate_parts(self.source.content, from_tool)
        elif from_tool:
            yield unreadable_note("a document")
        else:
            raise unsupported("source", f" of type {self.source.type} for a document, only inline")


class _SearchResultBlock(ContentPart):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: Parts[TextPart]
    citations: _Citations = _Citations()

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        self.citations.require_off(from_tool)
        yield from filter(None, (self.title, self.source))
        yield from translate_parts(self.content, from_tool)


class _BrowserState(ContentPart):
    type: Literal["browser_state"]

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        state = {k: v for k, v in (self.model_extra or {}).items() if k != "cache_control"}
        yield json.dumps(state, ensure_ascii=False)

    def ignored(self) -> Iterator[str]:
        return iter(())


_Content = TextPart | _ImageBlock | _DocumentBlock | _SearchResultBlock


class _ThinkingBlock(RequestObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        if not self.thinking and self.signature.startswith(_SIGNED):
            with contextlib.suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(_SIGNED)).decode()
        return self.thinking


class _ToolUseBlock(RequestObject):
    neutral = RequestObject.neutral | {"toolset_name": (), "caller": ({"type": "direct"},)}
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class _ToolResultBlock(RequestObject):
    neutral = RequestObject.neutral | {"toolset_name": ()}
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Tagged[_Content | _FoundTool | _BrowserState]] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def translated(self) -> Json:
        failed = ["Error: the tool failed."] if self.is_error or self.status == "failed" else []
        content = content_of([*failed, *translate_parts(self.content, from_tool=True)])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class AnthropicTool(ToolFields):
    """A client's tool. Of those that Anthropic runs or defines, only a search is accepted."""

    type: str = "custom"
    input_schema: Json | None = None
    input_examples: Items[Json] = Field(default_factory=list)
    defer_loading: bool = False

    def model_post_init(self, context: object) -> None:
        if self.type != "custom" and not self.is_search:
            raise unsupported("tools", f" of type {self.type}, only custom ones")
        super().model_post_init(context)

    @property
    def is_search(self) -> bool:
        return self.type.startswith("tool_search_tool_")

    def translated(self) -> Json:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = "\n".join(filter(None, (self.description, *examples)))
        return tool_definition(self.name, description, self.input_schema, self.strict)


class _NamedTool(RequestObject):
    type: Literal["tool_reference"]
    name: str


class _DefinedTool(RequestObject):
    type: Literal["tool_definition"]
    definition: AnthropicTool


class _ToolChange(RequestObject):
    type: Literal["tool_addition", "tool_removal"]
    tool: Tagged[_NamedTool | _DefinedTool]


class _MessageEffort(RequestObject):
    effort: str | None = None


_Block = _Content | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock | _ToolChange


class AnthropicMessage(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Parts[Tagged[_Block]] = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _MessageEffort = _MessageEffort()

    def model_post_init(self, context: object) -> None:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise unsupported("messages", " without `content`")
        if self.role != "assistant":
            for block in self.content:
                if isinstance(block, _ToolUseBlock | _ThinkingBlock):
                    raise unsupported(block.type, f" in a message of the {self.role}")

    def translated(self) -> Iterator[Json]:
        """Results of calls are parts of a user's turn here, and messages of their own for us."""
        blocks = self.content
        results = [block for block in blocks if isinstance(block, _ToolResultBlock)]
        yield from (result.translated() for result in results)
        # Claude Code puts a file that a tool has read beside the tool's result.
        parts = translate_parts((b for b in blocks if isinstance(b, _Content)), bool(results))
        uses = [block for block in blocks if isinstance(block, _ToolUseBlock)]
        thoughts = [block.text for block in blocks if isinstance(block, _ThinkingBlock)]
        if parts or uses or not (results or self.role == "system"):
            yield {
                "role": self.role,
                "content": content_of(map(tools_part, parts) if results else parts),
                "reasoning_content": "".join(thoughts),
                "tool_calls": [tool_call(use.id, use.name, use.input) for use in uses],
            }


def offered_tools(
    tools: list[AnthropicTool], messages: list[AnthropicMessage]
) -> list[AnthropicTool]:
    """The tools for the prompt. A deferred one must be named in the history, or searched for."""
    finds_all = any(tool.is_search for tool in tools)
    known = [tool for tool in tools if not tool.is_search]
    shown = {tool.name for tool in known if finds_all or not tool.defer_loading}
    for block in (block for message in messages for block in message.content):
        if isinstance(block, _ToolResultBlock):
            shown |= {found.text for found in block.content if isinstance(found, _FoundTool)}
        elif isinstance(block, _ToolChange):
            changed = block.tool.definition if isinstance(block.tool, _DefinedTool) else block.tool
            if isinstance(changed, AnthropicTool) and not changed.is_search:
                known = [tool for tool in known if tool.name != changed.name] + [changed]
            if block.type == "tool_addition":
                shown.add(changed.name)
            else:
                shown.discard(changed.name)
    return [tool for tool in known if tool.name in shown]
