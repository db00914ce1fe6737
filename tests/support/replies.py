"""Puts what a model might write through a request's grammar and parser, with no model."""

import contextlib
import itertools
import json
from dataclasses import dataclass

import numpy as np

from localspec import InvalidToolCall, Notice, Reasoning, Text, ToolCallPiece
from localspec.options import request_options
from localspec.sampling.constraint import constraint_for
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.output.detokenizer import IncrementalDetokenizer
from tests.support import templates

ASK = [{"role": "user", "content": "Fix it."}]


class Forbidden(AssertionError):
    """The grammar does not allow a token. The message is the reply up to it."""


@dataclass
class Read:
    events: list

    def _joined(self, kind):
        return "".join(event.text for event in self.events if type(event) is kind)

    @property
    def reasoning(self):
        return self._joined(Reasoning)

    @property
    def text(self):
        return self._joined(Text)

    @property
    def invalid(self):
        return [event for event in self.events if type(event) is InvalidToolCall]

    @property
    def notices(self):
        return [event for event in self.events if type(event) is Notice]

    @property
    def calls(self):
        """The name and the arguments of each valid one."""
        left_out = {call.id for call in self.invalid}
        pieces = (e for e in self.events if type(e) is ToolCallPiece and e.id not in left_out)
        return [
            (name, json.loads("".join(piece.arguments for piece in own)))
            for (_, name), own in itertools.groupby(pieces, lambda e: (e.id, e.name))
        ]


class Speaker:
    """A chat template on a vocabulary."""

    def __init__(self, tokenizer, template):
        self.tokenizer, self.prompts = tokenizer, InputProcessor(tokenizer, template, 1_000_000)

    def prompt(self, chat=ASK, **options):
        return self.prompts.chat(messages_of(chat, None), None, request_options(options))

    def spelled(self, tokens):
        return b"".join(map(self.tokenizer.piece, tokens)).decode(errors="replace")

    def rendered(self, chat=ASK, **options):
        return self.spelled(self.prompt(chat, **options).tokens)

    def constraint(self, chat=ASK, **options):
        prompt = self.prompt(chat, **options)
        return constraint_for(request_options(options), self.tokenizer, prompt)

    def read(self, reply, chat=ASK, *, ends=True, constrained=True, **options):
        """`reply` is tokens, or text in which special tokens are spelled."""
        tokens = self.tokenizer.encode(reply, True) if isinstance(reply, str) else reply
        prompt = self.prompt(chat, **options)
        constraint = constraint_for(request_options(options), self.tokenizer, prompt)
        for at, token in enumerate([*tokens, *[self.tokenizer.eos] * ends]):
            if constraint and constrained:
                if not constraint.allows(np.array([token]))[0]:
                    raise Forbidden(repr(self.spelled(tokens[: at + 1])))
                constraint.accept(token)
        stream = IncrementalDetokenizer(self.tokenizer, prompt, ())
        events = [event for token in tokens for event in stream.feed(token, "target")]
        return Read(events + stream.flush(ends))

    def allows(self, reply, **options):
        try:
            self.read(reply, **options)
        except Forbidden:
            return False
        return True

    def wander(self, seed, **options):
        """The tokens of a reply that is random within its grammar, and inclined to end."""
        random, constraint = np.random.default_rng(seed), self.constraint(**options)
        ids = range(self.tokenizer.size)
        pieces = [self.tokenizer.piece(token) for token in ids]
        weights = np.array([30.0 if len(p) > 1 or p in b"\"'}])>" else 1.0 for p in pieces])
        weights[[piece.isspace() for piece in pieces]] = 0.2
        syntax = self.prompt(**options).parser_params.tools.format.syntax
        tokens, planned = [], []
        while len(tokens) < 5000:
            allowed = constraint.allows(None)
            # A raw string ends only at its delimiter, which chance would never spell.
            if not planned and allowed.sum() > 100 and random.random() < 0.2:
                planned = self.tokenizer.encode(syntax.delimiter, True)
            if not (planned and allowed[planned[0]]):
                chances = weights * allowed
                planned = [int(random.choice(len(chances), p=chances / chances.sum()))]
            if (token := planned.pop(0)) in self.tokenizer.end_tokens:
                return tokens
            constraint.accept(token)
            tokens.append(token)
        raise AssertionError(self.spelled(tokens))


@contextlib.contextmanager
def speaker(name, folder):
    """Of a template in llama.cpp's tree, or of `chatml`."""
    template = CHATML if name == "chatml" else templates.collection()[name]
    with templates.tokenizer(templates.vocabulary_file(folder / "v.gguf", template)) as tokenizer:
        yield Speaker(tokenizer, template)
