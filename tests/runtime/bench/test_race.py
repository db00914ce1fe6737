import threading
from dataclasses import dataclass

from localspec.bench.prompts import BenchPrompt
from localspec.bench.race import Timing, run_race

PROMPTS = [BenchPrompt(text, "any", text) for text in "1234"]


@dataclass
class Scripted:
    name: str
    answer: object

    def run(self, prompt, max_tokens):
        if prompt.isdigit():  # The other prompt is the warm-up.
            self.answer(self.name + prompt)
        return Timing(max_tokens, 1.0, 1.0, 0.1, 3, 4, 2, 0)


def test_contenders_take_turns_and_the_order_reverses():
    asked = []
    trials = run_race([Scripted(name, asked.append) for name in "abc"], PROMPTS[:3], 5)
    assert " ".join(asked) == "a1 b1 c1 c2 b2 a2 a3 b3 c3"
    assert ["".join(trial.timings) for trial in trials] == ["abc"] * 3


def test_concurrent_prompts_are_sent_together_and_counted_as_one_trial():
    both = threading.Barrier(2)
    trials = run_race([Scripted("a", lambda _: both.wait(60))], PROMPTS, 5, concurrency=2)
    assert [trial.prompt.id for trial in trials] == ["1", "3"]
    timing = trials[0].timings["a"]
    assert (timing.tokens, timing.steps, timing.drafted, timing.accepted) == (10, 6, 8, 4)
    assert timing.tokens_per_second == 10 / timing.seconds
