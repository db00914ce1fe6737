import pytest

import localspec
from localspec.bench import summary
from localspec.bench.prompts import BenchPrompt, read_prompts
from localspec.bench.race import InProcess, Timing, Trial, run_race
from tests.support import rules


def trial(kind, control, ours):
    speeds = {summary.PLAIN: 10, summary.CONTROL: control, summary.OURS: ours}
    timings = {name: Timing(10, s, 10 / s, 0.1, 5, 8, 4, 100) for name, s in speeds.items()}
    return Trial(BenchPrompt("1", kind, ""), timings)


def test_ratios_are_geometric_and_noise_widens_their_intervals():
    def rows(control):
        trials = [trial("a", control, 10), trial("a", 10, 40), trial("b", 10, 20)]
        return {row.kind: row for row in summary.summarise(trials) if row.contender == summary.OURS}

    quiet, noisy = rows(10.1), rows(13)
    assert [row.speedup.value for row in quiet.values()] == pytest.approx([2, 2, 2])
    assert noisy["b"].speedup.low < quiet["b"].speedup.low < 2 < quiet["b"].speedup.high
    assert quiet["all"].speedup.high == pytest.approx(2 * 2 ** (4.30 / 3**0.5))
    assert (quiet["a"].tokens_per_step, quiet["a"].acceptance_rate) == (2, 0.5)


def test_a_race_without_plain_decoding_has_no_speedups():
    timings = {summary.OURS: trial("a", 10, 20).timings[summary.OURS]}
    rows = summary.summarise([Trial(BenchPrompt("1", "a", ""), timings)])
    assert [(round(row.tokens_per_second), row.speedup) for row in rows] == [(20, None)] * 2


def test_a_repeated_prompt_gains_nothing_from_memory(load, files):
    ours = InProcess("ours", load(files["target"]), {"temperature": 0})
    first, second = run_race([ours], [BenchPrompt("1", "a", "Hi")] * 2, max_tokens=40)
    assert second.timings["ours"].steps > 0.8 * first.timings["ours"].steps


def test_a_head_is_a_source_of_its_own(load, tmp_path):
    model = load(*rules.pair(tmp_path, "eagle3", gaps=True), context=512)
    ours = InProcess(summary.OURS, model, {"temperature": 0, "speculation": 3})
    plain = InProcess(summary.PLAIN, model, {"temperature": 0, "speculation": "off"})
    trials = run_race([plain, ours], [BenchPrompt("1", "a", "Count.")], max_tokens=200)
    accepted = trials[0].timings[summary.OURS].accepted
    assert accepted > 100
    assert [row.sources for row in summary.summarise(trials)] == [{}, {"head": accepted / 200}] * 2


@pytest.mark.parametrize(("text", "told"), [("", "no prompts"), ('{"turns": ["a"]}\n[]', "Line 2")])
def test_a_bad_prompt_file(tmp_path, text, told):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(localspec.OptionError, match=told):
        read_prompts(tmp_path / "p.jsonl")
