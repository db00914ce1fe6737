"""Checks that a trained draft head fits a target, since llama.cpp aborts on most that do not."""

from localspec_registry.metadata import graphs
from localspec_registry.metadata.model_arch import ModelArch


def incompatibility(target: ModelArch, head: ModelArch) -> str:
    """The first reason why the head cannot run with the target; nothing if it can."""
    if not head.kind:
        return f"it is {head.title} ({head.architecture})"
    if reason := head.flaw or _architecture(target, head):
        return reason
    if head.vocabulary_size != target.vocabulary_size:
        return (
            f"its vocabulary has {head.vocabulary_size:,} tokens, "
            f"and the target's has {target.vocabulary_size:,}"
        )
    if head.target_width != target.width:
        return f"it is for a target of width {head.target_width}, and this one has {target.width}"
    if head.kind == "eagle3" and head.borrows and head.width != target.width:
        return (
            f"it borrows the target's embeddings, of width {target.width}, "
            f"and its own width is {head.width}"
        )
    if reason := _state_widths(target, head):
        return reason
    return _caches(target, head) if head.kind == "assistant" else _layers(target, head)


def _architecture(target: ModelArch, head: ModelArch) -> str:
    ours = target.architecture
    if head.kind == "assistant":
        return "" if ours == "gemma4" else f"it is {head.title}, and the target is {ours}"
    if head.kind != "mtp":
        gives = ours in graphs.LAYER_INPUTS
        return "" if gives else f"llama.cpp does not give the inputs of the layers of {ours}"
    if head.architecture != ours:
        return f"it is {head.title} for {head.architecture}, and the target is {ours}"
    return "" if ours in graphs.MTP else f"llama.cpp cannot run the MTP head of {ours}"


def _state_widths(target: ModelArch, head: ModelArch) -> str:
    """llama.cpp copies `state_width` numbers of a state, even where its graph computes others."""
    if head.kind == "mtp" and target.architecture in graphs.WIDE_STATE:
        theirs, ours = head.state_width, target.state_width
        return "" if theirs == ours else f"its state has {theirs} numbers, and the target's {ours}"
    if head.kind != "assistant" and head.state_width != head.width:
        return f"its embedding_length_out is {head.state_width}, not {head.width}"
    reads_state = head.kind == "eagle3" and target.layers in head.target_layers
    if (reads_state or not head.target_layers) and target.state_width != target.width:
        return f"the target's final state has {target.state_width} numbers, not {target.width}"
    return ""


def _layers(target: ModelArch, head: ModelArch) -> str:
    # The layer after the last is the final state for EAGLE-3, and the last output for the others.
    one_more = graphs.FINAL_STATE if head.kind == "eagle3" else graphs.LAST_OUTPUT
    count = target.layers + (target.architecture in one_more)
    for layer in head.target_layers:
        if not 0 <= layer < count:
            return f"it reads layer {layer}, and the target has layers 0 to {target.layers - 1}"
    return ""


def _caches(target: ModelArch, head: ModelArch) -> str:
    """Checks a Gemma 4 assistant, which reads the KV cache of the target's last two layers."""
    theirs = target.attention[: target.layers][-2:]
    if [slides for slides, *_ in theirs] != [True, False]:
        return "the target does not end with a sliding-window layer and a full one"
    for layer in head.attention:
        if layer != (shared := theirs[0 if layer[0] else 1]):
            ours, wanted = _cache(shared), _cache(layer)
            return f"its layers read a cache of {wanted}, and the target's has {ours}"
    return ""


def _cache(layer: list[int]) -> str:
    return "{1} KV heads with keys of {2} and values of {3}".format(*layer)
