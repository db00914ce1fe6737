"""The target's chats, and their rows on disk."""

import contextlib
import random

import numpy as np
import pytest

from localspec.distillation.chats import ChatWriter
from localspec.distillation.dataset import ROW, Dataset, Part
from localspec.distillation.teacher import Chat, Teacher
from localspec.options import load_options
from tests.support import tiny
from tests.support.planning import EXACT


@pytest.fixture
def teacher():
    with contextlib.ExitStack() as stack:
        yield lambda path, layers: stack.enter_context(
            contextlib.closing(Teacher(path, load_options(EXACT), layers))
        )


def fixed(id, tokens):
    def steps():
        for token in tokens:
            _ = yield token, Part.REPLY

    return Chat(id, steps(), len(tokens))


def written(teacher, chats, folder):
    folder.mkdir()
    dataset = Dataset(folder, 3 * 64)
    with dataset.writer("1") as writer:
        for rows, states in teacher.decode(iter(chats)):
            writer.append(rows, states)
    return dataset.examples("1")


@pytest.mark.parametrize(("architecture", "last"), [("llama", 3), ("qwen35", 4)])
def test_a_chat_among_many_gets_the_states_that_it_has_alone(teacher, tmp_path, architecture, last):
    target = teacher(tiny.random_model(tmp_path / "m.gguf", architecture, layers=4), [0, 2, last])
    generator = random.Random(0)
    texts = [generator.choices(range(20, 200), k=generator.randint(2, 12)) for _ in range(70)]
    together = written(target, (fixed(n, t) for n, t in enumerate(texts, 1)), tmp_path / "all")
    assert [example.tokens(Part.REPLY) for example in together] == texts
    for at in 0, 31, 40, 69:
        [alone] = written(target, [fixed(1, texts[at])], tmp_path / str(at))
        assert together[at].states() == pytest.approx(alone.states(), abs=0.03)
        assert list(together[at].rows["ids"][:, 0]) == list(alone.rows["ids"][:, 0])


def test_a_prompt_is_answered_in_the_template_and_only_once(teacher, tmp_path):
    target = teacher(tiny.random_model(tmp_path / "m.gguf"), [0, 1, 1])

    def chat(earlier, name):
        writer = ChatWriter(target.prompts, target.tokenizer, random.Random(1), earlier)
        return written(target, [Chat(1, writer.own_chat(), writer.max_length)], tmp_path / name)[0]

    first = chat([], "first")
    template = target.prompts.detokenize(first.tokens(Part.TEMPLATE))
    assert template == "<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"
    assert first.tokens(Part.REPLY)
    assert not chat([first.tokens(Part.PROMPT)], "copy").tokens(Part.REPLY)


def test_a_shard_that_was_cut_anywhere_keeps_its_whole_rows(tmp_path):
    dataset, rows = Dataset(tmp_path, 2), np.zeros(3, ROW)
    rows["sequence"], rows["token"] = 7, [1, 2, 3]
    states = np.float32([[3e5, -4e5], [3, 4], [0, 0]])
    with dataset.writer("1") as writer:
        writer.append(rows, states)
    with (tmp_path / "1.states").open("r+b") as file:
        file.truncate(11)
    with dataset.writer("1") as writer:
        writer.append(rows[:1], states[:1])
    [example] = dataset.examples("1")
    assert list(example.rows["token"]) == [1, 2, 1]
    restored = example.states() * example.rows["scale"][:, None]
    assert restored == pytest.approx(states[[0, 1, 0]], rel=1e-3)
