"""Describes how each kind of draft head is connected to its target."""

from dataclasses import dataclass, replace

from localspec_registry.metadata import graphs


@dataclass(frozen=True)
class HeadSpec:
    """The inputs and outputs of one kind of draft head.

    The head takes the target's hidden state for position p at its own position p + `lead`. If
    `paired`, it takes the token at p + 1 with it. A `nextn` head runs in llama.cpp's MTP context. A
    head that is not `cached` reads the target's KV cache, and needs no prefill. One that `encodes`
    first maps the target's states to its own. A `lattice` head outputs candidates with transition
    scores in place of logits. One that `reads_anchor` takes the target's last state, encoded, with
    each token of its block.

    Some of llama.cpp's graphs do not select the output tokens. These need `all_states` or
    `all_logits`, or the first token's output would be returned for the last. Others always select
    them, and abort if all are asked for. A `hybrid` head's memory splits a batch by sequences.
    """

    nextn: bool = False
    lead: int = 0
    paired: bool = False
    cached: bool = True
    encodes: bool = False
    lattice: bool = False
    reads_anchor: bool = False
    hybrid: bool = False
    all_states: bool = False
    all_logits: bool = False


HEAD_SPECS = {
    "mtp": HeadSpec(nextn=True, lead=1, paired=True, all_states=True),
    "assistant": HeadSpec(nextn=True, lead=1, paired=True, cached=False),
    "dflash": HeadSpec(),
    "dspark": HeadSpec(),
    "dflash2": HeadSpec(lattice=True, all_states=True),
    "lilicorr": HeadSpec(lattice=True, reads_anchor=True, all_states=True),
    "eagle3": HeadSpec(paired=True, encodes=True, all_states=True, all_logits=True),
}


def head_spec_of(kind: str, architecture: str) -> HeadSpec:
    """Each architecture has an MTP graph of its own. The other kinds have one for all targets."""
    if kind != "mtp":
        return HEAD_SPECS[kind]
    masked, hybrid = architecture in graphs.MTP_MASKED, architecture in graphs.MTP_HYBRID
    return replace(HEAD_SPECS[kind], all_states=not masked, hybrid=hybrid)
