"""Turns a chat, raw text or an infill request into the tokens of a prompt that fits the context."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from localspec.backend.image_chunks import next_boundary
from localspec.backend.model.tokenizer import Tokenizer
from localspec.backend.sandbox import SandboxError
from localspec.errors import ContextError, OptionError, TemplateError
from localspec.options import RequestOptions, request_options
from localspec.text.input import default_templates, resume_points, truncation
from localspec.text.input.chat_params import ChatParams
from localspec.text.input.messages import IMAGE, Message, count_leading_system
from localspec.text.input.special_tokens import SpecialTokens
from localspec.text.input.template_caps import TemplateCaps
from localspec.text.output.encoded import EncodedPrompt

# No real text averages more characters a token, so a longer one is refused before it is tokenised.
MOST_CHARACTERS_A_TOKEN = 32
# The token before a change in the text may change too, and a head needs the one before that again.
_TOKENS_BEFORE_A_CHANGE = 2


class InputProcessor:
    """Builds the prompts for one model's tokenizer and chat template (`source`).

    The engine sets four attributes: `context` is the present limit in tokens, `advice` ends the
    error for a prompt over it, `images` turns a picture into placeholder token ids, and with
    `needs_checkpoints` a chat's prompt gets its `resume_points`.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None, context: int) -> None:
        self._tokenizer = tokenizer
        self.context = context
        self.advice = "Shorten it, or load the model with a larger context."
        self.needs_checkpoints = False
        self._notices: tuple[str, ...] = ()
        if not source:
            chatml = any(special.spelling == "<|im_start|>" for special in tokenizer.specials)
            source = default_templates.CHATML if chatml else default_templates.TRANSCRIPT
            name = "ChatML" if chatml else "a plain User/Assistant transcript"
            self._notices = (f"This model has no chat template, so {name} is used.",)
        self.source = source
        self.images: Callable[[bytes, int], list[int]] = _no_projector
        self._special_tokens = SpecialTokens(tokenizer.specials, source, tokenizer.encode)

    @property
    def capabilities(self) -> frozenset[str]:
        found = {"infill": self._tokenizer.infill is not None}
        with contextlib.suppress(SandboxError):
            found |= {"thinking": bool(self._caps.tags), "tools": True}
        return frozenset(name for name, has in found.items() if has)

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise OptionError(f"The text must be a string, not {text!r:.60}.")
        if special:
            return self._tokenizer.encode(text, special=True)
        return self._special_tokens.encode_text(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._tokenizer.piece, self.checked_ids(ids))).decode(errors="replace")

    def checked_ids(self, ids: Sequence[int]) -> list[int]:
        size = self._tokenizer.size
        if not isinstance(ids, list | tuple):
            raise OptionError(f"Give a string or a list of token ids, not {ids!r:.60}.")
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise OptionError(f"A token id must be from 0 to {size - 1}, not {token!r:.60}.")
        return list(ids)

    def raw(self, prompt: str | Sequence[int], special: bool = False) -> EncodedPrompt:
        """A prompt without a template. Token ids are taken as they are, with no BOS added."""
        if isinstance(prompt, str):
            tokens = self._with_bos(self._tokenize_within_context(prompt, special))
        else:
            tokens = self.checked_ids(prompt)
        if not tokens:
            raise OptionError("The prompt is empty. Give the model some text to continue.")
        self._require_room(len(tokens))
        return EncodedPrompt(tokens)

    def infill(
        self,
        prefix: str | Sequence[int],
        suffix: str,
        files: Mapping[str, str],
        options: RequestOptions,
    ) -> EncodedPrompt:
        """A fill-in-the-middle prompt. Truncation drops whole files, then text far from the gap."""
        if not (marks := self._tokenizer.infill):
            raise OptionError(
                "This model has no tokens for filling in the middle. Leave out the suffix, or "
                "use a code model such as qwen2.5-coder."
            )
        if not isinstance(files, Mapping):
            raise OptionError(f"files must map names to texts, unlike {files!r:.60}.")
        room = self.context - min(options["max_tokens"] or self.context, self.context // 4)

        def tokenize_part(text: str, keep: slice) -> list[int]:
            cut = options["truncate"] and isinstance(text, str)
            return self.tokenize(text[keep]) if cut else self._tokenize_within_context(text)

        most = self.context * MOST_CHARACTERS_A_TOKEN
        if isinstance(prefix, str):
            before = tokenize_part(prefix, slice(-most, None))
        else:
            before = self.checked_ids(prefix)
        after = tokenize_part(suffix, slice(most))
        # Without a token between files, a blank line parts them.
        separator = [marks.separator] if marks.separator >= 0 else self.tokenize("\n\n")
        others = [
            [
                *separator,
                *self.tokenize(name),
                *self.tokenize("\n"),
                *tokenize_part(text, slice(most)),
            ]
            for name, text in files.items()
        ]
        head = [marks.repository, *self.tokenize("project\n")] if marks.repository >= 0 else []
        foot = [*separator, *self.tokenize("file\n")]
        notices: tuple[str, ...] = ()
        if options["truncate"]:
            room = max(room - 4, 0)  # BOS and the three markers take four tokens.
            whole = len(others), len(before), len(after)
            after = after[: max(room // 4, room - len(before))]
            before = before[max(0, len(before) + len(after) - room) :]
            while others and sum(map(len, (head, foot, before, after, *others))) > room:
                del others[0]
            if whole != (len(others), len(before), len(after)):
                notices = (f"Text was dropped to fit the context of {self.context} tokens.",)
        earlier = [*head, *itertools.chain(*others), *foot] if others else []
        middle = [marks.prefix, *before, marks.suffix, *after, marks.middle]
        tokens = self._with_bos(earlier + middle)
        self._require_room(len(tokens))
        return EncodedPrompt(tokens, notices=notices)

    def chat(
        self, messages: list[Message], max_tokens: int | None, options: RequestOptions | None = None
    ) -> EncodedPrompt:
        """A chat's prompt. A last assistant's message without calls is continued by the reply."""
        options = options or request_options({})
        begun = Message("assistant", "")
        if len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].calls:
            messages, begun = messages[:-1], messages[-1]
        self._require_room_for_text(len(begun.reasoning) + len(begun.content))
        with _template_errors():
            params = ChatParams(self._caps, self._special_tokens, options, messages[-1].role, begun)

            def render(chat: list[Message]) -> str:
                return params.prompt(chat, self._tokenizer)[0]

            def encode(kept: list[Message]) -> EncodedPrompt:
                self._require_room_for_text(truncation.characters(kept))
                text, prompt = params.prompt(kept, self._tokenizer)
                offsets = []
                if self.needs_checkpoints:
                    offsets = resume_points.offsets_in(text, kept, render)
                tokens, points = self._encode(text, kept, offsets)
                return replace(prompt, tokens=tokens, resume_points=points)

            if options["truncate"]:
                prompt = truncation.fit(messages, self.context, max_tokens, encode, self.tokenize)
            else:
                prompt = encode(messages)
        if not prompt.tokens:
            raise OptionError("The chat template made an empty prompt. Send a user message.")
        self._require_room(len(prompt.tokens))
        notices = self._notices
        if prompt.dropped:
            dropped = messages[count_leading_system(messages) :][: prompt.dropped]
            turns = 1 + sum(message.role == "user" for message in dropped[1:])
            what = "turn was" if turns == 1 else f"{turns} turns were"
            notices += (f"The oldest {what} dropped to fit the context of {self.context} tokens.",)
        if self.source == default_templates.TRANSCRIPT:
            prompt = replace(prompt, stops=(*prompt.stops, default_templates.TRANSCRIPT_STOP))
        return replace(prompt, notices=notices)

    @functools.cached_property
    def _caps(self) -> TemplateCaps:
        return TemplateCaps(self.source, self._tokenizer)

    def _encode(
        self, text: str, messages: list[Message], offsets: Sequence[int]
    ) -> tuple[list[int], tuple[int, ...]]:
        """The tokens, and for each offset how many of them would survive a change of text there."""
        self._require_room_for_text(len(text))
        pictures = [image for message in messages for image in message.images]
        parts = text.split(IMAGE)
        if len(parts) != len(pictures) + 1:
            raise TemplateError("The model's chat template loses an image. Send it as the user.")
        tokens, starts = self._special_tokens.encode(parts[0]), [0]
        for index, (picture, part) in enumerate(zip(pictures, parts[1:], strict=True)):
            self._require_room(len(tokens), at_least=True)
            tokens += self.images(picture, index)
            starts.append(len(tokens))
            tokens += self._special_tokens.encode(part)
        prompt = self._with_bos(tokens)

        def surviving(offset: int) -> int:
            *earlier, part = text[:offset].split(IMAGE)
            count = starts[len(earlier)] + len(self._special_tokens.encode(part))
            count += len(prompt) - len(tokens) - _TOKENS_BEFORE_A_CHANGE
            return next_boundary(prompt, max(0, count))

        return prompt, tuple(map(surviving, offsets))

    def _tokenize_within_context(self, text: str, special: bool = False) -> list[int]:
        if isinstance(text, str):
            self._require_room_for_text(len(text))
        return self.tokenize(text, special)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = [self._tokenizer.bos]
        return bos + tokens if self._tokenizer.wants_bos and tokens[:1] != bos else tokens

    def _require_room_for_text(self, characters: int) -> None:
        self._require_room(characters // MOST_CHARACTERS_A_TOKEN, at_least=True)

    def _require_room(self, count: int, at_least: bool = False) -> None:
        if count >= self.context:
            raise ContextError.of(count, self.context, self.advice, at_least)


def _no_projector(image: bytes, index: int) -> list[int]:
    raise OptionError("This model cannot see images. Use one that has a projector.")


@contextlib.contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except SandboxError as failure:
        raise TemplateError(
            f"The model's chat template failed: {failure.reason[-300:]}. Check the order of the "
            "messages, or try another copy of the model."
        ) from None
