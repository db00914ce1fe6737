"""Reads a prompt into the contexts before it is sent."""

import contextlib

from localspec.decoding.request import Request
from localspec.decoding.sampler import Sampler
from localspec.engine import Engine
from localspec.interrupt import Interrupt, Interrupted
from localspec.options import Options


def read_ahead(engine: Engine, tokens: list[int], interrupt: Interrupt) -> None:
    """Only the contexts change, and a later request keeps just the prefix that it shares."""
    target, options = engine.decoder.target, Options()
    sampler = Sampler(options, target.vocabulary_size)
    request = Request(tokens, len(tokens), options, sampler, interrupt=interrupt)
    try:
        with contextlib.suppress(Interrupted), engine.turns.step(interrupt):
            for _ in engine.decoder.read(request):
                pass
            target.feed(tokens[len(target.tokens) :], 0)
            for level in engine.decoder.speculator.levels:
                level.model.begin(tokens, len(tokens), interrupt)
                level.model.advance()
                if level.model.has_room() and not level.asleep:
                    level.model.run(())
    finally:
        engine.finish(interrupt)
