"""Describes how each kind of draft head is connected to its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadSpec:
    """The inputs and outputs of one kind of draft head.

    The head takes the target's hidden state for position p at its own position p + `lead`. If
    `paired`, it takes the token at p + 1 with it. A `nextn` head runs in llama.cpp's MTP context. A
    head that is not `cached` reads the target's KV cache, and needs no prefill. One that `encodes`
    first maps the target's states to its own. A `lattice` head outputs candidates with transition
    scores in place of logits.

    Some of llama.cpp's graphs do not select the output tokens. These need `all_states` or
    `all_logits`, or the first token's output would be returned for the last.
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
