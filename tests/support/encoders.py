"""A BERT checkpoint with random weights, and the results that any such checkpoint should give."""

import json
import math
import string

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

_WIDTH, _HIDDEN, _LAYERS = 64, 128, 2
_LETTERS = string.ascii_lowercase + string.digits
_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_bert(folder, pooling="mean_tokens", positions=64, classes=0):
    """With `classes` it has a classifier, and with one class it is a cross-encoder."""
    words = [*_SPECIALS, *_LETTERS, *(f"##{c}" for c in _LETTERS), ".", ",", "the", "##ing"]
    tokenizer = Tokenizer(models.WordPiece({w: n for n, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(_SPECIALS)
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    if not classes:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    config = {
        "architectures": ["BertForSequenceClassification" if classes else "BertModel"],
        "model_type": "bert",
        "hidden_act": "gelu",
        "hidden_size": _WIDTH,
        "intermediate_size": _HIDDEN,
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": positions,
        "num_attention_heads": 2,
        "num_hidden_layers": _LAYERS,
        "type_vocab_size": 2,
        "vocab_size": len(words),
    }
    (folder / "config.json").write_text(json.dumps(config))
    tables = {"word": len(words), "position": positions, "token_type": 2}
    shapes = {f"embeddings.{k}_embeddings.weight": (n, _WIDTH) for k, n in tables.items()}
    layer = {f"attention.self.{part}": (_WIDTH, _WIDTH) for part in ("query", "key", "value")} | {
        "attention.output.dense": (_WIDTH, _WIDTH),
        "attention.output.LayerNorm": (_WIDTH,),
        "intermediate.dense": (_HIDDEN, _WIDTH),
        "output.dense": (_WIDTH, _HIDDEN),
        "output.LayerNorm": (_WIDTH,),
    }
    modules = {f"encoder.layer.{n}.{k}": s for n in range(_LAYERS) for k, s in layer.items()}
    for name, shape in (modules | {"embeddings.LayerNorm": (_WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    if classes:
        shapes |= {"pooler.dense.weight": (_WIDTH, _WIDTH), "pooler.dense.bias": (_WIDTH,)}
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes |= {"classifier.weight": (classes, _WIDTH), "classifier.bias": (classes,)}
    random = np.random.default_rng(0)
    tensors = {
        name: (random.normal(0, 0.15, shape) + name.endswith("Norm.weight")).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def reference(folder, text, pooling="mean_tokens"):
    """The text's ids and its unit vector."""
    ids, states = _forward(folder, [text])
    vector = states[0] if pooling == "cls_token" else states.mean(0)
    return ids, vector / np.linalg.norm(vector)


def reference_logit(folder, query, document):
    """The pair's ids and a cross-encoder's output for it."""
    ids, states = _forward(folder, [query, document])
    tensors = _tensors(folder)
    pooled = np.tanh(tensors["pooler.dense.weight"] @ states[0] + tensors["pooler.dense.bias"])
    return ids, (tensors["classifier.weight"] @ pooled + tensors["classifier.bias"]).item()


def _tensors(folder):
    stored = load_file(folder / "model.safetensors")
    return {name.removeprefix("bert."): values for name, values in stored.items()}


def _forward(folder, texts):
    """The ids and their last hidden states, by the BERT paper's equations and without llama.cpp."""
    config, tensors = json.loads((folder / "config.json").read_text()), _tensors(folder)
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    plain = spec | dict.fromkeys(("padding", "truncation", "post_processor"))
    tokenizer, words = Tokenizer.from_str(json.dumps(plain)).compile(), spec["model"]["vocab"]
    ids, types, heads = [words["[CLS]"]], [0], config["num_attention_heads"]
    for number, text in enumerate(texts):
        ids += [*tokenizer.encode(text).ids, words["[SEP]"]]
        types += [number] * (len(ids) - len(types))

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * tensors[f"{name}.LayerNorm.weight"] + tensors[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": range(len(ids)), "token_type": types}
    x = sum(tensors[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in rows.items())
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{part}").reshape(len(ids), heads, -1)
            for part in ("query", "key", "value")
        )
        scores = np.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(x.shape), f"{layer}.attention.output.dense")
        x = norm(x, f"{layer}.attention.output")
        wide = linear(x, f"{layer}.intermediate.dense")
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(x + linear(wide, f"{layer}.output.dense"), f"{layer}.output")
    return ids, x
