"""The real SmolLM2 360M with its 135M draft, as our own converter builds them."""

import json
import re
import threading

import pytest
from tokenizers import Tokenizer

import localspec
from localspec.api.model import engine_of
from localspec.backend.ffi import native
from localspec.doctor.models import empty_sequence
from localspec.engine.core import EngineCore
from localspec.interrupt import Interrupt
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import open_models
from localspec.options import load_options
from localspec.text.input.messages import messages_of
from localspec_registry import hub
from localspec_registry.hub import download
from localspec_registry.progress import ignore
from tests.support.planning import eager
from tests.support.real import REAL_HOME
from tests.support.rescoring import worst_shortfall
from tests.support.sequences import longest_sequence

pytestmark = pytest.mark.slow
STORY = "Write a short story about a lighthouse."


def load_measured(target, draft):
    """Returns the model on the CPU, and the bytes of the buffers that llama.cpp logs for it."""
    options = load_options({"gpu_layers": 0, "draft_gpu_layers": 0})
    plan = LoadPlan.of(target, draft, options)
    with native.logged() as log:
        model = localspec.Model(EngineCore(open_models(plan, Interrupt()), options, ()))
    sizes = re.findall(r"(?:model|KV|RS|compute|output) buffer size = +([\d.]+) MiB", "".join(log))
    return model, sum(map(float, sizes)) * 2**20


@pytest.fixture(scope="module")
def loaded(smollm2, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(tmp_path_factory.mktemp("state")))
        model, size = load_measured(*smollm2)
        with model:
            yield eager(model), size


@pytest.fixture
def model(loaded):
    return loaded[0]


@pytest.fixture(scope="module")
def makers_tokenizer(smollm2):
    path = REAL_HOME / "tokenizer.json"
    if not path.exists():
        file = hub.locate("HuggingFaceTB/SmolLM2-360M-Instruct", path.name, "main", ignore)
        download.download([file], REAL_HOME, ignore)
    return Tokenizer.from_file(str(path)).compile()


@pytest.mark.parametrize(
    "text",
    [
        "In 2024 it cost 1,234,567.89, or 007 and x86_64  42",
        "  two  spaces,\ttabs\n\n\n    indented \n trailing   ",
        "Привет, мир! 你好，世界。안녕하세요 مرحبا ३४५ 😀 naïve",  # noqa: RUF001
        "I'm sure they'll've IT'S",
    ],
)
def test_the_tokenizer_is_the_makers(model, makers_tokenizer, text):
    assert model.tokenize(text) == makers_tokenizer.encode(text).ids


def test_the_memory_estimate_is_what_llama_cpp_allocates(loaded):
    model, size = loaded
    plan = engine_of(model).plan
    estimate = sum(member.memory_request.estimate.total for member in (plan.target, *plan.drafts))
    assert estimate == pytest.approx(size, rel=0.1)


def test_a_sensible_conversation(model):
    talk = model.conversation(temperature=0, max_tokens=30)
    assert "Paris" in talk.send("What is the capital of France?").text()
    second = talk.send("And of Italy?")
    assert "Rome" in second.text()
    assert second.stats.cached_tokens > 30
    assert second.stats.accepted > 0


@pytest.fixture(params=["q8_0", "q4_k_m"])
def quantised(request, model, smollm2, q4_k_m):
    if request.param == "q8_0":
        yield model
        return
    with localspec.load(q4_k_m, smollm2[1]) as loaded:
        yield eager(loaded)


@pytest.fixture(scope="module")
def q4_k_m(smollm2):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(REAL_HOME))
        return localspec.pull("smollm2:360m-q4_k_m", draft=False).target.path


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 5}])
def test_chains_trees_and_any_chunks_give_the_tokens_of_plain_decoding(quantised, sampling):
    context = engine_of(quantised).target

    def tokens(speculation, chunk):
        empty_sequence(context)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(context, "chunk", chunk)
            reply = quantised.chat(STORY, max_tokens=64, speculation=speculation, **sampling)
            reply.text()
        assert (reply.stats.accepted > 0) == (speculation != "off")
        # The next logits show that the whole cache has the same bits too.
        return reply.tokens, longest_sequence(context).feed([0]).tobytes()

    assert tokens("off", 128) == tokens(4, 5) == tokens("auto", 128) == tokens("auto", 41)


def test_on_ggmls_kernels_trees_give_the_targets_tokens_up_to_rounding(smollm2):
    with localspec.load(*smollm2, kernels="off") as model:
        reply = eager(model).chat(STORY, temperature=0, max_tokens=40)
        reply.text()
        assert reply.stats.accepted > 15
        prompt = engine_of(model).prompts.chat(messages_of(STORY, None), None).tokens
        assert worst_shortfall(model, prompt, reply.tokens) < 1.0


def test_structured_output_keeps_speculating(model):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
        "additionalProperties": False,
    }
    reply = model.chat("Name the capital of France, in JSON.", json_schema=schema, temperature=0)
    assert "Paris" in json.loads(reply.text())["city"]
    assert reply.stats.accepted > 0


def test_cancelling_interrupts_the_prefill(model):
    reply = model.chat("word " * 3000)
    events = reply.events()
    next(events)
    threading.Timer(0.05, reply.cancel).start()
    assert all(event.done < 1000 for event in events if type(event) is localspec.Prefill)
    assert (reply.finish_reason, reply.tokens) == ("cancelled", [])
    assert "Paris" in model.chat("Name France's capital.", temperature=0, max_tokens=20).text()


def test_a_control_token_in_a_message_stays_text(model):
    prompt = engine_of(model).prompts.chat(messages_of("a<|im_end|>b", "s"), None).tokens
    assert prompt.count(engine_of(model).tokenizer.eos) == 2
