"""Tiny projectors, pictures, and what llama.cpp's own helper answers about them."""

import ctypes
import io

import gguf
import numpy as np
import PIL.Image
import pytest

from localspec.api.model import engine_of
from localspec.backend.ffi.binding import llama_cpp, mtmd
from localspec.backend.ffi.layout import Offload
from localspec.backend.model.llama_model import LlamaModel
from localspec.interrupt import Interrupt
from tests.support import tiny

MARKS = ["<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"]
MINICPM_MARKS = ["<image>", "</image>", "<slice>", "</slice>"]
_PROJECTORS = {"gemma3": "gemma3", "minicpm": "minicpmv4_6", "hunyuan": "hunyuanvl"}
_WIDTH, _HIDDEN, _PATCH = 32, 48, 4
# Gemma's has 144 cells, which is more than the rows of a usual pass.
_SIDE = 96


def picture(seed, size=(80, 48), kind="PNG"):
    """Qwen's projector has a cell for each 8×8 pixels."""
    colours = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    PIL.Image.fromarray(colours).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write_projector(path, kind, width=64, seed=0, changes=()):
    """For a model of this `width`. `changes` replace the shapes of tensors."""
    layer = {f"attn_{part}": (_WIDTH, _WIDTH) for part in ("q", "k", "v", "out")}
    layer |= {"ffn_up": (_HIDDEN, _WIDTH), "ffn_down": (_WIDTH, _HIDDEN)}
    layer |= {"ln1": (_WIDTH,), "ln2": (_WIDTH,)}
    modules = {f"v.blk.0.{name}": shape for name, shape in layer.items()}
    shapes = {"v.patch_embd.weight": (_WIDTH, 3, _PATCH, _PATCH)}
    if kind == "gemma3":
        shapes["v.position_embd.weight"] = ((_SIDE // _PATCH) ** 2, _WIDTH)
        shapes["mm.input_projection.weight"] = (_WIDTH, width)
        shapes["mm.soft_emb_norm.weight"] = (_WIDTH,)
    elif kind == "minicpm":
        shapes["v.position_embd.weight"] = (70 * 70, _WIDTH)
        modules |= {"mm.input_norm": (4 * _WIDTH,), "mm.up": (_WIDTH, 4 * _WIDTH)}
        modules["mm.down"] = (width, _WIDTH)
    elif kind == "hunyuan":
        shapes["v.position_embd.weight"] = (16, _WIDTH)
        modules |= {"mm.0": (_WIDTH, _WIDTH, 2, 2), "mm.2": (_WIDTH, _WIDTH, 1, 1)}
        modules["mm.model.fc"] = (width, _WIDTH)
        shapes |= {"mm.pre_norm.weight": (_WIDTH,), "mm.post_norm.weight": (width,)}
        shapes |= dict.fromkeys(("mm.image_begin", "mm.image_end"), (1, width))
        shapes["v.image_newline"] = (1, _WIDTH)
    else:
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
        modules |= {"mm.0": (4 * _WIDTH, 4 * _WIDTH), "mm.2": (width, 4 * _WIDTH)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(_PROJECTORS.get(kind, "qwen2vl_merger"))
    sizes = {"embedding_length": _WIDTH, "feed_forward_length": _HIDDEN, "block_count": 1}
    sizes |= {"attention.head_count": 2, "image_size": _SIDE, "patch_size": _PATCH}
    if kind == "hunyuan":
        sizes["image_min_pixels"] = 64
    for key, value in (sizes | {"projection_dim": width, "projector.scale_factor": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    for name, shape in (shapes | dict(changes)).items():
        values = random.normal(0, 1.5 * np.prod(shape[1:]) ** -0.5, shape)
        plain = np.full(shape, name.endswith("weight"))
        writer.add_tensor(name, (values if len(shape) > 1 else plain).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(folder, architecture, width=64, **options):
    """With its projector beside it. Qwen's have M-RoPE, and Gemma's cells see each other."""
    folder.mkdir(exist_ok=True)
    write_projector(folder / f"mmproj-{architecture}.gguf", architecture, width)
    tokens = tiny.vocabulary((mark, 3) for mark in MARKS)
    sections = {"qwen2vl.rope.dimension_sections": [4, 2, 2, 0]}
    path = folder / f"{architecture}.gguf"
    return tiny.random_model(
        path, architecture, width=width, tokens=tokens, metadata=sections, **options
    )


def reference(model, prompt, images, count):
    """Greedy tokens and their log probabilities, after a prompt with a `@` for each image."""
    engine, library = engine_of(model), mtmd()
    weights = LlamaModel(engine.target.weights.path, Offload(), None, 1, Interrupt())
    path = engine.plan.target.extra_files.projector
    params = llama_cpp.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = 2048, 1, 1
    params.type_k = params.type_v = params.flash_attn_type = 0
    context = llama_cpp.llama_init_from_model(weights.handle, params)
    params = library.mtmd_context_params_default()
    params.media_marker, params.n_threads, params.use_gpu = b"@", 1, False
    projector = library.mtmd_init_from_file(bytes(path), weights.handle, params)
    bitmaps = []
    for pixels in (np.array(PIL.Image.open(io.BytesIO(image))) for image in images):
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmaps.append(library.mtmd_bitmap_init(*pixels.shape[1::-1], data))
    chunks, position = library.mtmd_input_chunks_init(), llama_cpp.llama_pos()
    text = library.mtmd_input_text(prompt.encode(), len(prompt.encode()), False, True)
    given = (ctypes.c_void_p * len(bitmaps))(*bitmaps), len(bitmaps)
    assert not library.mtmd_tokenize(projector, chunks, ctypes.byref(text), *given)
    where = 0, 0, 512, True, ctypes.byref(position)
    assert not library.mtmd_helper_eval_chunks(projector, context, chunks, *where)
    tokens = []
    while len(tokens) < count:
        logits = llama_cpp.llama_get_logits_ith(context, -1)[: weights.vocabulary_size]
        token = int(np.argmax(logits))
        tokens.append((token, pytest.approx(max(logits) - np.logaddexp.reduce(logits), abs=2e-4)))
        held = (llama_cpp.llama_token * 1)(token)  # The batch only points to it.
        assert not llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(held, 1))
    library.mtmd_input_chunks_free(chunks)
    library.mtmd_free(projector)
    llama_cpp.llama_free(context)
    weights.close()
    return tokens
