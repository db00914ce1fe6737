"""How each kind of head is connected to its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadSpec:
    """A head's row for the target's position p is at p + `lead`, and holds the target's state.

    If `paired`, it also holds the token at p + 1. A head that is not `cached` reads the target's
    cache and needs no feeding. One that `encodes` first maps the states to its own. A `lattice`
    comes in place of logits. Where llama.cpp's graph does not pick out the rows with logits,
    `all_states` or `all_logits` must be asked for, or the first row's would come for the last.
    """

    nextn: bool = False
    lead: int = 0
    paired: bool = False
    cached: bool = True
    encodes: bool = False
    lattice: bool = False
    all_states: bool = False
    all_logits: bool = False


HEAD_SPECS = {
    "mtp": HeadSpec(nextn=True, lead=1, paired=True, all_states=True),
    "assistant": HeadSpec(nextn=True, lead=1, paired=True, cached=False),
    "dflash": HeadSpec(),
    "dspark": HeadSpec(),
    "dflash2": HeadSpec(lattice=True, all_states=True),
    "eagle3": HeadSpec(paired=True, encodes=True, all_states=True, all_logits=True),
}
