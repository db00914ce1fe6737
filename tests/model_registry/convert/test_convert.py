import json

import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry.install.import_files import import_path
from localspec_registry.library import catalog
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.sequences import target_sequence

WIDTH, HEADS, KV_HEADS, HEAD = 64, 4, 2, 16
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def checkpoint(folder, **overrides):
    """A one-layer Llama in BF16, as a maker would publish it. Gives its weights as floats."""
    folder.mkdir()
    tokens = tiny.vocabulary()
    layer = {f"self_attn.{p}_proj": (WIDTH, WIDTH) for p in "qo"}
    layer |= {f"self_attn.{p}_proj": (KV_HEADS * HEAD, WIDTH) for p in "kv"}
    layer |= {f"mlp.{p}_proj": (WIDTH, WIDTH) for p in ("gate", "up", "down")}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (len(tokens), WIDTH), "norm": (WIDTH,)}
    random, weights, entries, data = np.random.default_rng(0), {}, {}, b""
    for name, shape in shapes.items():
        values = random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        halves = (values.view(np.uint32) >> 16).astype("<u2")
        weights[name.removeprefix("layers.0.")] = (halves.astype(np.uint32) << 16).view(np.float32)
        span = [len(data), len(data := data + halves.tobytes())]
        entries[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    head = json.dumps(entries).encode()
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    config = {
        "model_type": "llama",
        "vocab_size": len(tokens),
        "num_hidden_layers": 1,
        "max_position_embeddings": 256,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": tiny.EOS,
    }
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {t: i for i, (t, _) in enumerate(tokens)},
            "merges": [["Ġ", "Ġ"]],
        },
        "added_tokens": [
            {"id": i, "content": t, "special": True} for i, t in enumerate(tiny.CONTROLS)
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    }
    (folder / "config.json").write_text(json.dumps(config | overrides))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return weights


def reference_logits(w, tokens, scaling):
    """Llama's forward pass in the checkpoint's own layout."""

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    frequencies = 10000.0 ** -(np.arange(0, HEAD, 2) / HEAD)
    if scaling:
        smooth = np.clip((32 * frequencies / (2 * np.pi) - 1) / 3, 0, 1)
        frequencies = (1 - smooth) * frequencies / 8 + smooth * frequencies
    angles = np.tile(np.outer(np.arange(len(tokens)), frequencies), 2)[:, None]
    x = w["embed_tokens"][tokens]
    q, k, v = (
        (norm(x, "input_layernorm") @ w[f"self_attn.{p}_proj"].T).reshape(len(tokens), -1, HEAD)
        for p in "qkv"
    )
    q, k = (
        h * np.cos(angles) + np.concatenate([-h[..., 8:], h[..., :8]], -1) * np.sin(angles)
        for h in (q, k)
    )
    scores = np.exp(np.einsum("hd,thd->ht", q[-1], k.repeat(2, 1)) / HEAD**0.5)
    mixed = np.einsum("ht,thd->hd", scores / scores.sum(1, keepdims=True), v.repeat(2, 1))
    x = x[-1] + w["self_attn.o_proj"] @ mixed.ravel()
    gate, up = (w[f"mlp.{p}_proj"] @ norm(x, "post_attention_layernorm") for p in ("gate", "up"))
    return w["embed_tokens"] @ norm(
        x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up), "norm"
    )


@pytest.mark.parametrize("scaling", [None, LLAMA3])
def test_the_converted_model_computes_what_the_checkpoint_does(load, tmp_path, scaling):
    weights = checkpoint(tmp_path / "fox", rope_scaling=scaling)
    import_path(tmp_path / "fox", "f16", ignore, quantise, name="Vixen")
    with pytest.raises(localspec.LocalspecError, match="Another model is called vixen"):
        import_path(tmp_path / "fox", "f16", ignore, quantise, name="vixen")
    model = load("vixen")
    tokens = model.tokenize("The quick brown fox jumps over the lazy dog")
    logits = target_sequence(model).feed(tokens)[0]
    assert logits == pytest.approx(reference_logits(weights, tokens, scaling), abs=0.05)


def test_pull_builds_what_is_not_published_and_says_so(hub, load, tmp_path, home):
    checkpoint(tmp_path / "fox")
    for name in ("smollm2:360m", "smollm2:135m"):
        for file in (tmp_path / "fox").iterdir():
            hub.put(catalog.find(name)[0].source, file.name, file)
    reports = []
    pair = localspec.pull("smollm2:360m-q8_0", reports.append)
    assert any("No published GGUF" in report.message for report in reports)
    assert {"convert", "quantise"} <= {report.stage for report in reports}
    assert pair.draft.info.size < pair.target.info.size
    assert load(pair.target.name, pair.draft.name).complete("Hi", max_tokens=3, seed=1).text()
    kept = {path for path in (home / "models").glob("smollm2*/**/*") if path.is_file()}
    assert kept == {pair.target.path, pair.draft.path}


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    checkpoint(tmp_path / "fox", model_type="gpt2")
    for file in (tmp_path / "fox").iterdir():
        hub.put("some/fox", file.name, file)
    with pytest.raises(localspec.LocalspecError, match=r"Only the Llama architecture.*gpt2"):
        localspec.pull("some/fox")
    assert hub.gets("model.safetensors") == []


@pytest.mark.parametrize(
    ("file", "damage", "told"),
    [
        ("model.safetensors", lambda data: data[:-10], "cut short"),
        ("tokenizer.json", lambda data: data.replace(b"ByteLevel", b"Metaspace"), "byte-level BPE"),
        ("config.json", lambda data: data.replace(b'layers": 1', b'layers": 2'), "incomplete"),
    ],
)
def test_a_bad_checkpoint_leaves_no_file(tmp_path, home, file, damage, told):
    checkpoint(tmp_path / "fox")
    (tmp_path / "fox" / file).write_bytes(damage((tmp_path / "fox" / file).read_bytes()))
    with pytest.raises(localspec.LocalspecError, match=told):
        import_path(tmp_path / "fox", "q8_0", ignore, quantise)
    assert list(home.glob("models/fox*/*")) == []
