"""llama.cpp's collection of chat templates, each on a small vocabulary of bytes and its markers."""

import contextlib
import re

from localspec.backend.chat.template import Template
from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.model.tokenizer import Tokenizer
from localspec.backend.sandbox import SandboxError
from scripts import vendored
from tests.support import tiny
from tests.support.toolchain import CACHE

_MARKER = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[\w:]+\|>|</?(?:\w+:)?(?:think|tool_call|tool_response)(?::\w+)?>|<(?:start|end)_of_turn>"  # noqa: RUF001
    r"|\[/?[A-Z_]{4,}\]|</s>|<seed:eos>|<SPECIAL_\d+>|\[e~\[|<sep>|<end_of_sentence>"
    r'|<\|"\|>|</?arg_(?:key|value)>'
)


def collection():
    return {
        path.stem: path.read_text("utf-8")
        for path in vendored.folder(CACHE).glob("templates/*.jinja")
    }


def markers(template):
    """Likely special tokens, with the one that ends an answer first."""
    roles = "user", "assistant", "user"
    chat = [{"role": role, "content": f"Qq{index}"} for index, role in enumerate(roles)]
    shown = ""
    with contextlib.suppress(SandboxError):
        shown = Template(template, "<s>", "</s>", ()).render(chat).partition("Qq1")[2]
    found = [*_MARKER.findall(shown.partition("Qq2")[0]), "</s>", *_MARKER.findall(template)]
    found += ["<think>", "</think>"] if "</think>" in found else []
    closers = ("<|END_RESPONSE|>", "<|END_TEXT|>", "<|end|>" if "<|return|>" in found else "")
    end = "<|return|>" if "<|return|>" in found else next(m for m in found if m not in closers)
    return list(dict.fromkeys([end, *found]))


def vocabulary(template):
    end, *others = markers(template)
    tokens = tiny.vocabulary((marker, 3) for marker in others)
    tokens[: len(tiny.CONTROLS)] = [(f"<unused{at}>", 3) for at in range(len(tiny.CONTROLS))]
    tokens[tiny.EOS], tokens[tiny.BOS] = (end, 3), ("<s>", 3)
    return tokens


@contextlib.contextmanager
def tokenizer(path):
    """Of a file that may have no weights."""
    native.start()
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
    try:
        yield Tokenizer(llama_cpp.llama_model_get_vocab(model), path)
    finally:
        llama_cpp.llama_model_free(model)


def vocabulary_file(path, template):
    tokens = vocabulary(template)
    ends = [at for at, (text, _) in enumerate(tokens) if text == "<|observation|>"]
    metadata = {"tokenizer.ggml.eom_token_id": ends[0]} if ends else {}
    return tiny.write(path, "llama", {}, {}, tokens, template=None, metadata=metadata)
