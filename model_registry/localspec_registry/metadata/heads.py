"""Checks that a trained draft head fits a target, since llama.cpp aborts on most that do not."""

from localspec_registry.metadata.model_arch import ModelArch

# The architectures whose graphs in llama.cpp give their final state, and their layers' inputs.
_WITH_MTP = ("qwen35", "qwen35moe", "qwen3next")
_GIVE_STATE = (*_WITH_MTP, "gemma4", "gpt-oss")
_GIVE_LAYERS = (*_GIVE_STATE, "llama", "qwen3", "qwen3moe", "qwen3vl", "granite")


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
    for side in (target,) if head.kind == "assistant" else (head, target):
        if side.state_width != side.width:
            whose = "its" if side is head else "the target's"
            return f"{whose} embedding_length_out is {side.state_width}, not {side.width}"
    return _caches(target, head) if head.kind == "assistant" else _layers(target, head)


def _architecture(target: ModelArch, head: ModelArch) -> str:
    ours = target.architecture
    if head.kind == "assistant":
        return "" if ours == "gemma4" else f"it is {head.title}, and the target is {ours}"
    if head.kind != "mtp":
        gives = ours in _GIVE_LAYERS
        return "" if gives else f"localspec cannot give it the inputs of the layers of {ours}"
    if head.architecture != ours:
        return f"it is {head.title} for {head.architecture}, and the target is {ours}"
    return "" if ours in _WITH_MTP else f"localspec cannot drive the MTP head of {ours}"


def _layers(target: ModelArch, head: ModelArch) -> str:
    # For EAGLE-3, the layer after the last stands for the final state.
    count = target.layers + (head.kind == "eagle3" and target.architecture in _GIVE_STATE)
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
