import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec.settings.values import settings_path
from localspec_registry import convert
from localspec_registry.library import index
from localspec_registry.progress import ignore
from tests.support import encoders


def test_the_list_has_what_load_takes(files, tmp_path):
    assert localspec.list_models() == []
    checkpoint, bert = encoders.write_bert(tmp_path / "bert"), tmp_path / "bert.gguf"
    convert.build(checkpoint, bert, "f16", "bert", ignore, quantise)
    (broken := tmp_path / "broken.gguf").write_bytes(b"GGUF")
    for name, path in {"fox:f32": files["target"], "bert:f16": bert, "broken:f32": broken}.items():
        index.add(name, path, "imported")
    embedder, fox = localspec.list_models()
    assert (embedder.name, embedder.kind, embedder.architecture) == (
        "bert:f16",
        "embedding",
        "bert",
    )
    assert (fox.name, fox.kind, fox.origin) == ("fox:f32", "model", "imported")
    assert (fox.path, fox.size) == (files["target"], files["target"].stat().st_size)


def test_a_preset_lies_over_the_settings_and_is_ready_to_use(files, home):
    index.add("fox:f32", files["target"], "imported")
    settings_path().write_text(
        "model = 'fox:f32'\n[load]\ncontext = 64\ndraft = 'none'\n[chat]\ntop_k = 1\n"
        "[presets.terse]\nsystem = 'Be brief'\nmax_tokens = 2\ncontext = 128"
    )
    assert localspec.list_presets() == ["terse"]
    terse, loading = localspec.preset("terse"), {"context": 128, "draft": None}
    assert terse == localspec.Preset("fox:f32", "Be brief", {"max_tokens": 2}, loading)
    with localspec.load(terse.model, **terse.load) as model:
        reply = model.chat("Hi", terse.system, **terse.options, ignore_eos=True)
        reply.text()
        assert (len(reply.tokens), model.context) == (2, 128)
    with pytest.raises(localspec.OptionError, match="Choose from terse"):
        localspec.preset("absent")
    for opening in localspec.load, localspec.connect:
        with pytest.raises(localspec.ModelNotFoundError, match="terse is a preset"):
            opening("terse")
