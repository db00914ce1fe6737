"""The expected tokens are those of llama.cpp's own helper, which has none of our bookkeeping."""

import base64
import dataclasses
import sys

import llama_cpp
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.model import preflight
from localspec.backend.model.projector import Projector
from localspec.loading.load_plan import LoadPlan
from localspec.options import load_options
from tests.support import gpu, heads, vision
from tests.support.planning import as_on_a_gpu
from tests.support.texts import finished, noise
from tests.support.vision import picture

GREEDY = {"temperature": 0, "max_tokens": 24, "logprobs": 0}
ONE, OTHER = picture(1), picture(2)
architectures = pytest.mark.parametrize("architecture", ["qwen2vl", "qwen35", "gemma3"])
check_loadable = preflight.check_loadable


def cases(name, quick, *slow):
    marked = [pytest.param(case, marks=pytest.mark.slow) for case in slow]
    return pytest.mark.parametrize(name, [quick, *marked])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    # Only every sixth layer of a Gemma sees beyond its window.
    layers = {"qwen2vl": 2, "qwen35": 2, "gemma3": 6}
    return {k: vision.write_model(folder / k, k, context=1024, layers=n) for k, n in layers.items()}


def chatml(*texts):
    roles = ["user", "assistant"] * len(texts)
    turns = (f"<|im_start|>{r}\n{text}<|im_end|>\n" for r, text in zip(roles, texts, strict=False))
    return "".join(turns) + "<|im_start|>assistant\n"


def expected(model, text, *images):
    return vision.reference(model, chatml(text), images, GREEDY["max_tokens"])


def said(reply):
    return [(each.token, each.logprob) for each in finished(reply).logprobs]


def user(*parts):
    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        url = f"data:image/png;base64,{base64.b64encode(given).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return {"role": "user", "content": list(map(part, parts))}


class Forking:
    """A drafter that knows the reply, and so adds branches beside lookup's draft tokens."""

    def __init__(self):
        self.reply, self.texts = [], []

    def propose(self, tokens, limit):
        self.texts.append(tokens)
        done = len(tokens) - len(self.texts[0]) + 1
        return [(token, 0.3) for token, _ in self.reply[done : done + 2]] + [(9, 0.3)]


@architectures
def test_speculation_goes_on_with_the_text_alone(models, tmp_path, load, architecture):
    draft = vision.write_model(tmp_path, "qwen2vl", noise=0.5)
    model = load(models[architecture], draft, drafters=[forking := Forking()])
    tall = picture(3, (32, 200))
    forking.reply = expected(model, "Look: @ and @, then say.", ONE, tall)
    reply = finished(model.chat([user("Look: ", ONE, " and ", tall, ", then say.")], **GREEDY))
    assert said(reply) == forking.reply
    assert 4 < reply.stats.accepted < reply.stats.drafted
    assert min(map(min, forking.texts)) >= 0
    cells = 288 if architecture == "gemma3" else 160
    assert reply.stats.prompt_tokens == len(forking.texts[0]) - 1 + cells


@cases("architecture", "qwen2vl", "qwen35", "gemma3")
def test_a_cached_prompt_is_reused_for_the_same_image_alone(models, load, architecture):
    model, text = load(models[architecture], disk_cache=100), noise(300)
    replies = [finished(model.chat(text, images=[each], **GREEDY)) for each in (ONE, OTHER, ONE)]
    assert [said(replies[0]), said(replies[2])] == [expected(model, f"@{text}", ONE)] * 2
    assert said(replies[1]) == expected(model, f"@{text}", OTHER) != said(replies[0])
    assert replies[1].stats.cached_tokens < 10
    # Its checkpoint is at the end of the message, before the tokens of the template.
    assert replies[2].stats.cached_tokens >= replies[2].stats.prompt_tokens - 20
    model.close()

    model = load(models[architecture], disk_cache=100)
    changed = finished(model.chat(text[:-20] + "?", images=[OTHER], **GREEDY))
    assert said(changed) == expected(model, f"@{text[:-20]}?", OTHER)
    assert changed.stats.cached_tokens > 250
    assert finished(model.chat(text, images=[picture(3)], **GREEDY)).stats.cached_tokens < 10


def test_another_projector_shares_no_cached_image(models, tmp_path, load):
    other = vision.write_projector(tmp_path / "other.gguf", "qwen2vl", seed=1)
    for projector in (None, other):
        with load(models["qwen2vl"], projector=projector, disk_cache=100) as model:
            reply = finished(model.chat(noise(300), images=[ONE], **GREEDY))
        assert reply.stats.cached_tokens < 10


@architectures
@cases("parallel", 4, 1)
def test_several_replies_at_once(models, load, architecture, parallel):
    model = load(models[architecture], parallel=parallel)
    asked = [("One?", ONE), ("And so?", ONE), ("Two?", OTHER), (noise(90), picture(4))]
    replies = [model.chat(text, images=[image], **GREEDY) for text, image in asked]
    for _ in zip(*(reply.events() for reply in replies), strict=False):
        pass
    assert [said(reply) for reply in replies] == [
        expected(model, f"@{text}", image) for text, image in asked
    ]


def test_a_conversation_remembers_its_images(models, tmp_path, load):
    (path := tmp_path / "one.png").write_bytes(ONE)
    model = load(models["qwen2vl"])
    talk = model.conversation(**GREEDY)
    first = finished(talk.send("What?", images=[path], grammar='root ::= "Noise."'))
    path.unlink()
    second = finished(talk.send("And?", images=[OTHER]))
    prompt = chatml("@What?", "Noise.", "@And?")
    assert said(second) == vision.reference(model, prompt, [ONE, OTHER], 24)
    assert second.stats.cached_tokens >= first.stats.prompt_tokens
    assert finished(model.chat(talk.messages[:-1], **GREEDY)).tokens == second.tokens


@cases("kind", "mtp", "assistant", "dflash", "eagle3")
def test_a_head_drafts_after_an_image(tmp_path, load, kind):
    target, head = heads.random_pair(tmp_path, kind)
    projector = vision.write_projector(tmp_path / "eyes.gguf", "qwen2vl")
    model = load(target, head or "built-in", projector=projector)
    for text in ("What?", "Which?"):
        reply = finished(model.chat(text, images=[ONE], speculation=3, **GREEDY))
        assert said(reply) == expected(model, f"@{text}", ONE)
        assert reply.stats.drafted > 20


@cases("architecture", "qwen2vl", "gemma3")
def test_static_shapes_follow_an_image(models, load, architecture):
    with as_on_a_gpu():
        model = load(models[architecture], drafters=[forking := Forking()])
    forking.reply = expected(model, "@What?", ONE)
    reply = model.chat("What?", images=[ONE], temperature=0, max_tokens=24)
    assert finished(reply).tokens == [token for token, _ in forking.reply]
    assert reply.stats.accepted > 4


@cases("architecture", "qwen2vl", "qwen35", "gemma3")
def test_a_reply_that_is_cancelled_at_an_image_leaves_it_whole(
    models, load, monkeypatch, architecture
):
    model, read = load(models[architecture]), Projector.decode
    reply = model.chat("What?", images=[ONE, OTHER], **GREEDY)
    with monkeypatch.context() as patch:
        patch.setattr(Projector, "decode", lambda *given: (read(*given), reply.cancel()))
        assert reply.text() == ""
        engine_of(model).thread.call(int)
    again = model.chat("What?", images=[ONE, OTHER], **GREEDY)
    assert said(again) == expected(model, "@@What?", ONE, OTHER)
    assert again.stats.cached_tokens > 60


@pytest.mark.slow
def test_an_image_chunk_fits_in_a_window_sized_cache(models, load, monkeypatch):
    def windowed(weights, settings):
        return LlamaContext(weights, dataclasses.replace(settings, windowed=True))

    monkeypatch.setattr("localspec.loading.loader.LlamaContext", windowed)
    model, text = load(models["gemma3"]), noise(100)
    for images in ([ONE, OTHER, picture(3), picture(4)], [ONE, OTHER, ONE]):
        reply = model.chat(text, images=images, **GREEDY)
        assert said(reply) == expected(model, "@" * len(images) + text, *images)


@pytest.mark.gpu
@architectures
def test_a_gpu_reads_an_image_as_the_cpu_does(tmp_path, architecture):
    path = vision.write_model(tmp_path, architecture, width=128, head=64, layers=6)
    with gpu.on_gpu(path) as model:
        [(token, logprob)] = said(model.chat("What?", images=[ONE], **GREEDY | {"max_tokens": 1}))
        [(wanted, roughly)] = vision.reference(model, chatml("@What?"), [ONE], 1)
    assert (token, logprob) == (wanted, pytest.approx(roughly.expected, abs=gpu.ROUNDING))


def test_no_text_stands_for_an_image(models, load):
    model = load(models["qwen2vl"])
    forged = "<__media__>\ufdd1<image>" + "".join(vision.MARKS)
    honest, lying = (model.chat(t, images=[ONE]).stats.prompt_tokens for t in ("", forged))
    assert lying - honest == len(forged.encode())


def test_a_large_image_is_scaled_to_half_the_context(models, load):
    model = load(models["qwen2vl"], context=256)
    reply = finished(model.chat("Hi", images=[picture(0, (200, 200))], **GREEDY))
    assert 64 < reply.stats.prompt_tokens - model.chat("Hi").stats.prompt_tokens <= 130
    with pytest.raises(localspec.ContextError, match="larger context"):
        model.chat("Hi", images=[ONE] * 5)


@cases("architecture", "qwen2vl", "gemma3")
def test_any_proportions_can_be_read(models, load, architecture):
    images = [picture(0, size) for size in [(1, 1), (1, 1000), (1000, 2)]]
    reply = load(models[architecture], context=2048).chat("Hi", images=images, max_tokens=1)
    assert len(finished(reply).tokens) == 1


def test_a_bad_image_is_refused_before_any_work(models, load):
    model = load(models["qwen2vl"])
    for image, told in [(ONE[:-400], "damaged"), (b"RIFF\0\0\0\0WAVEfmt ", "not a PNG")]:
        with pytest.raises(localspec.OptionError, match=told):
            model.chat([user("Hi", image)])


def test_a_model_without_a_projector_says_so(files, models, load):
    blind = load(files["target"])
    assert "images" in load(models["gemma3"]).capabilities - blind.capabilities
    with pytest.raises(localspec.OptionError, match=r"target has no projector.*mmproj"):
        blind.chat("Hi", images=[ONE])


def test_a_build_without_mtmd_says_what_to_do(models, load, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "llama_cpp.mtmd_cpp", raising=False)
    monkeypatch.delattr(llama_cpp, "mtmd_cpp", raising=False)
    monkeypatch.setenv("MTMD_CPP_LIB", str(tmp_path))
    model = load(models["qwen2vl"])
    with pytest.raises(localspec.LoadError, match=r"cannot read images.*make setup"):
        model.chat("Hi", images=[ONE])
    assert model.chat("Hi", max_tokens=2).text()


def test_a_projector_that_does_not_fit_is_refused(models, files, tmp_path, load, monkeypatch):
    monkeypatch.setattr(preflight, "check_loadable", check_loadable)
    wide = vision.write_projector(tmp_path / "wide.gguf", "qwen2vl", width=96)
    warped = {"v.blk.0.attn_q.weight": (32, 24)}
    warped = vision.write_projector(tmp_path / "warped.gguf", "qwen2vl", changes=warped)
    for projector, told in [
        (wide, "cannot read images for qwen2vl.*n_embd"),
        (warped, "crashes on .*warped"),
        (files["target"], "a whole model, not a multimodal projector"),
        (tmp_path / "none.gguf", "There is no file"),
    ]:
        with pytest.raises(localspec.LoadError, match=told):
            load(models["qwen2vl"], projector=projector)


def test_a_closed_model_reads_no_image(models, load):
    model = load(models["qwen2vl"])
    reply, see = model.chat("Hi", images=[ONE]), engine_of(model).multimodal.encode
    model.close()
    for late in (reply.text, lambda: see(OTHER)):
        with pytest.raises(localspec.ClosedError):
            late()


def test_the_plan_counts_the_projector(models):
    survey = LoadPlan.of(models["qwen2vl"], None, load_options({"gpu_layers": 0})).placed()
    plan, size = survey.placement, survey.target.extra_files.projector.stat().st_size
    assert plan.host == plan.target.estimate.total + 2 * size
