"""Direct passes on a loaded model, while it has no reply in progress."""

from localspec.api.model import engine_of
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
