"""One of Ollama's models answers with all the layers of its manifest."""

import contextlib
import hashlib
import json
import math

import pytest

import localspec
from localspec.api.model import engine_of
from localspec.server.names import ModelNames
from localspec.server.pool import ModelPool
from localspec_registry import library
from tests.runtime.loading.test_adapters import write_adapter
from tests.support import tiny
from tests.support.chatting import chatting
from tests.support.planning import EXACT
from tests.support.processes import localspec_command
from tests.support.serving import WEATHER, caller, serving
from tests.support.texts import finished

GREEDY = {"temperature": 0, "max_tokens": 20}
EXAMPLES = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
TURNS = "{{ if .System }}[{{ .System }}]{{ end }}Q: {{ .Prompt }} A: {{ .Response }}<|im_end|>"


@pytest.fixture
def create(tmp_path, files):
    """Like `ollama create`. A layer is a file, a text or JSON, or a tuple of several."""
    root = tmp_path / "user/.ollama/models"

    def blob(content):
        text = content if isinstance(content, str) or hasattr(content, "name") else None
        text = json.dumps(content) if text is None else text
        data = text.encode() if isinstance(text, str) else text.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        if not (path := root / f"blobs/sha256-{digest}").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return {"digest": f"sha256:{digest}"}

    def create(name, config=None, **layers):
        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **blob(content)}
            for kind, given in ({"model": files["target"]} | layers).items()
            for content in (given if isinstance(given, tuple) else [given])
        ]
        manifest = root / "manifests/registry.ollama.ai/library" / name / "latest"
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"config": blob(config or {}), "layers": listed}))
        return f"ollama/{name}"

    return create


@pytest.fixture
def adapters(tmp_path):
    paths = (tmp_path / "one.gguf", tmp_path / "two.gguf")
    for seed, path in enumerate(paths):
        write_adapter(path, seed)
    return paths


def tokens_of(model, prompt, system=None, **options):
    return model.chat(prompt, system, **options)._processor.request.token_ids


def prompt_of(model, prompt, system=None, **options):
    return model.detokenize(tokens_of(model, prompt, system, **options))


def notices_of(model):
    return [note for note in engine_of(model).plan.notes if "lookup" not in note]


def test_models_that_share_weights_each_have_their_adapters(create, load, files, adapters):
    names = [create("base"), create("one", adapter=adapters[0]), create("two", adapter=adapters)]
    create("copy", adapter=adapters, license="MIT")
    assert len(library.scan().models) == 3
    replies = [finished(load(name).chat("Hi", **GREEDY)).tokens for name in names]
    for lora, reply in zip([None, adapters[0], adapters], replies, strict=True):
        assert finished(load(files["target"], lora=lora).chat("Hi", **GREEDY)).tokens == reply
    assert len(set(map(tuple, replies))) == 3
    both = load(names[1], lora=adapters[1])
    assert finished(both.chat("Hi", **GREEDY)).tokens == replies[2]


def test_the_path_of_shared_weights_means_those_alone(create, load, files, adapters):
    path = library.resolve(create("tuned", adapter=adapters, system="Be brief.")).path
    ours, bare = (finished(load(each).chat("Hi", **GREEDY)) for each in (path, files["target"]))
    assert ours.tokens == bare.tokens


def test_the_system_prompt_is_a_default_and_the_messages_always_come(create, load, files):
    model, bare = load(create("m", system="Be brief.", messages=EXAMPLES)), load(files["target"])
    chat = [*EXAMPLES, {"role": "user", "content": "Hi"}]
    assert prompt_of(model, "Hi") == prompt_of(bare, chat, "Be brief.")
    assert prompt_of(model, "Hi", "Be long.") == prompt_of(bare, chat, "Be long.")
    assert notices_of(model) == []


def test_dropped_messages_are_counted_in_the_callers_chat(create, load, files):
    chat = [{"role": role, "content": 40 * "x"} for role in ["user", "assistant"] * 8 + ["user"]]
    model = load(create("m", messages=EXAMPLES), context=256)
    reply = model.chat(chat, truncate=True, max_tokens=1)
    kept = prompt_of(model, chat, truncate=True, max_tokens=1).count(40 * "x")
    assert 0 < reply.dropped == len(chat) - kept


def test_parameters_are_defaults(create, load, files):
    ours = {"temperature": 1.5, "top_k": 5, "seed": 7, "repeat_penalty": 1.4, "repeat_last_n": 8}
    model = load(create("m", params=ours | {"num_predict": 12, "num_ctx": 256, "mirostat": 0}))
    bare = load(files["target"])
    assert (
        finished(model.chat("Hi")).tokens == finished(bare.chat("Hi", max_tokens=12, **ours)).tokens
    )
    assert len(finished(model.chat("Hi", max_tokens=3)).tokens) == 3
    assert notices_of(model) == []


def test_stop_parameters_end_the_reply(create, load, tmp_path):
    pieces = ["One", " two", "<|user|>", " three"]
    path = tiny.scripted_model(tmp_path / "m.gguf", pieces, special={"<|user|>": 3})
    model = load(create("m", model=path, params={"stop": ["<|user|>", " two", "<|im_end|>"]}))
    assert (model.chat("Hi").text(), model.complete("Hi").text()) == ("One", "One")
    assert model.chat("Hi", stop="other").text() == "One two"


def test_the_template_writes_the_prompt(create, load):
    model = load(create("m", template=TURNS, system="Be brief.", messages=EXAMPLES))
    assert prompt_of(model, "Hi") == "[Be brief.]Q: 2+2 A: 4<|im_end|>Q: Hi A: "
    tokens = tokens_of(model, "<|im_end|>")
    assert tokens.count(tiny.EOS) == 1
    assert notices_of(model) == []


def test_a_template_can_switch_thinking(create, load, tmp_path):
    template = (
        "{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}assistant: "
        "{{ if and .IsThinkSet (not .Think) }}<think></think>{{ end }}"
    )
    model = load(create("m", model=caller(tmp_path / "m.gguf"), template=template))
    assert prompt_of(model, "Hi", think=False) == "user: Hi\nassistant: <think></think>"
    assert prompt_of(model, "Hi") == "user: Hi\nassistant: "
    assert finished(model.chat("Hi")).reasoning == "Hmm"


def test_tools_use_the_files_template_and_say_so(create, load, tmp_path):
    path = caller(tmp_path / "m.gguf")
    model = load(create("m", model=path, template=TURNS, params={"stop": ["<|eot_id|>"]}))
    reply = finished(model.chat("Hi", tools=[WEATHER]))
    assert (reply.tool_calls[0].arguments, reply.finish_reason) == ({"city": "Oslo"}, "tool_calls")
    assert any("not Ollama's" in notice for notice in reply.notices)


@pytest.mark.parametrize(
    ("layers", "told"),
    [
        ({"params": {"mirostat": 2, "top_p": 7}}, "parameter mirostat 2, parameter top_p 7"),
        ({"steering": "x"}, "steering layer"),
        ({"template": "{{ shout .Prompt }}"}, "template for ollama/m:latest uses `shout`"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "qwen3.5"}}, "built into Ollama"),
    ],
)
def test_what_is_not_honoured_is_said(create, load, files, layers, told):
    model = load(create("m", **layers))
    assert any(told in notice for notice in finished(model.chat("Hi", max_tokens=1)).notices)
    assert prompt_of(model, "Hi") == prompt_of(load(files["target"]), "Hi")


@pytest.mark.parametrize("kind", ["adapter", "system", "params", "messages", "template"])
def test_a_missing_layer_is_an_error(create, load, kind):
    name = create("m", **{kind: "gone"})
    library.resolve(name).source.manifest.files(kind)[0].unlink()
    with pytest.raises(localspec.LoadError, match="sha256-"):
        load(name)


def test_damaged_layers_and_split_weights_are_refused(create, load, files):
    for layers, told in [
        ({"params": "[1]"}, "damaged"),
        ({"messages": [{"role": "narrator"}]}, "no chat"),
        ({"model": (files["target"], files["good"])}, "several parts"),
    ]:
        with pytest.raises(localspec.LoadError, match=told):
            load(create("m", **layers))


async def test_every_front_end_gives_the_same_answer(create, load, files, adapters):
    parameters = {"temperature": 0, "num_predict": 12, "logit_bias": 1}
    plain = create("base", params=parameters)
    name = create("m", adapter=adapters, system="Be brief.", template=TURNS, params=parameters)
    wanted = (
        load(files["target"], lora=adapters)
        .complete("[Be brief.]Q: Hi A: ", temperature=0, max_tokens=12)
        .text()
    )
    assert load(name).chat("Hi").text() == wanted
    flags = "--threads 1 --kv-type f32 --no-flash-attention --json"
    done = localspec_command("run", name, "Hi", *flags.split())
    assert json.loads(done.stdout)["text"] == wanted
    assert "parameter logit_bias" in done.stderr + done.stdout
    async with chatting(name, **EXACT) as user:
        await user.ask("Hi")
        assert user.thread == ["Hi", wanted]
    with (
        contextlib.closing(ModelPool(ModelNames(), EXACT, math.inf)) as pool,
        serving(pool) as http,
    ):
        chat = [{"role": "user", "content": "Hi"}]
        bodies = ({"model": each, "messages": chat} for each in (plain, name))
        answers = [http.post("/v1/chat/completions", json=body).json() for body in bodies]
    base, tuned = (answer["choices"][0]["message"]["content"] for answer in answers)
    assert base != tuned == wanted


def test_a_schema_s_description_leaves_the_system_prompt(create, load):
    model = load(create("m", system="Be brief."))
    schema = {"description": "A word.", "schema": {"type": "string"}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    with serving(model) as http:
        usage = http.post("/v1/chat/completions", json=body).json()["usage"]
    assert usage["prompt_tokens"] == model.chat("Hi\n\nA word.", "Be brief.").stats.prompt_tokens
