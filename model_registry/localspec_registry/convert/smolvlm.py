"""Writes a SmolVLM checkpoint as two GGUF files: a Llama, and its multimodal projector."""

from pathlib import Path
from typing import Any

import gguf

from localspec_registry.convert.checkpoint import list_tensors, read_json
from localspec_registry.convert.llama import write_llama
from localspec_registry.convert.writing import renamed, write_tensors, writing
from localspec_registry.progress import Report

_VISION = ("model.vision_model.", "model.connector.")
_TENSORS_PER_LAYER, _OTHER_TENSORS = 16, 6


def write_language(
    folder: Path, config: dict[str, Any], path: Path, title: str, report: Report
) -> None:
    stored = {
        name.replace("text_model.", ""): tensor
        for name, tensor in list_tensors(folder).items()
        if not name.startswith(_VISION)
    }
    write_llama(folder, config["text_config"], path, title, report, stored)


def write_projector(
    folder: Path, config: dict[str, Any], path: Path, title: str, report: Report
) -> None:
    preparation = read_json(folder / "preprocessor_config.json")
    stored = {name: t for name, t in list_tensors(folder).items() if name.startswith(_VISION)}
    with writing(folder, path, "clip", title) as writer:
        vision = config["vision_config"]
        # config.json omits values that are at their defaults, so the tensors give these.
        layers = len([name for name in stored if name.endswith(".mlp.fc1.bias")])
        (hidden,) = stored["model.vision_model.encoder.layers.0.mlp.fc1.bias"].shape
        (width,) = stored["model.vision_model.post_layernorm.bias"].shape
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("idefics3")
        writer.add_vision_block_count(layers)
        writer.add_vision_embedding_length(width)
        writer.add_vision_feed_forward_length(hidden)
        writer.add_vision_head_count(vision.get("num_attention_heads", 16))
        writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_patch_size(vision["patch_size"])
        writer.add_vision_projector_scale_factor(config.get("scale_factor", 2))
        writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
        writer.add_vision_preproc_image_size(preparation["size"]["longest_edge"])
        writer.add_vision_image_mean(preparation["image_mean"])
        writer.add_vision_image_std(preparation["image_std"])
        needed = _TENSORS_PER_LAYER * layers + _OTHER_TENSORS
        tensors = renamed(stored, gguf.MODEL_ARCH.MMPROJ, layers, needed)
        write_tensors(writer, tensors, f"the projector of {title}", report)
