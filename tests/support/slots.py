"""Direct passes on a loaded model, while it has no reply in progress."""

from localspec.api.model import engine_of
from localspec.backend.interface import MAX_ROWS, shared_length
from localspec.interrupt import Interrupt


def bare_slot(context):
    """A slot of the context, with all of them emptied."""
    context.watch(Interrupt())
    for slot in context.slots:
        slot.truncate(0)
    return context.slots[0]


def target_slot(model):
    return bare_slot(engine_of(model).target)


def fullest_slot(context):
    """Where the longest kept text is."""
    context.watch(Interrupt())
    return max(context.slots, key=lambda slot: len(slot.tokens))


def logits_along(slot, prompt, tokens):
    """The logits after the prompt and after each of the tokens, a pass at a time."""
    slot.truncate(min(shared_length(slot.tokens, prompt), len(prompt) - 1))
    if unread := prompt[len(slot.tokens) : -1]:
        slot.feed(unread, 0)
    inputs = [prompt[-1], *tokens]
    for start in range(0, len(inputs), MAX_ROWS):
        part = inputs[start : start + MAX_ROWS]
        yield slot.feed(part, len(part))
