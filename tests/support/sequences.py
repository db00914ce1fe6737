"""Direct passes on a loaded model, while it has no reply in progress."""

from localspec.api.model import engine_of
from localspec.backend.interface import MAX_OUTPUTS, shared_length
from localspec.doctor.models import empty_sequence
from localspec.interrupt import Interrupt


def target_sequence(model):
    return empty_sequence(engine_of(model).target)


def longest_sequence(context):
    """The longest cached sequence."""
    context.watch(Interrupt())
    return max(context.sequences, key=lambda sequence: len(sequence.tokens))


def logits_along(sequence, prompt, tokens):
    """The logits after the prompt and after each of the tokens, a pass at a time."""
    sequence.truncate(min(shared_length(sequence.tokens, prompt), len(prompt) - 1))
    if unread := prompt[len(sequence.tokens) : -1]:
        sequence.feed(unread, 0)
    inputs = [prompt[-1], *tokens]
    for start in range(0, len(inputs), MAX_OUTPUTS):
        part = inputs[start : start + MAX_OUTPUTS]
        yield sequence.feed(part, len(part))
