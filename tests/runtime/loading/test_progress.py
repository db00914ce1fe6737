import itertools

import pytest

import localspec


def test_a_load_reports_its_stages_and_the_bytes_read(load, files):
    reports = []
    load(files["target"], files["good"], progress=reports.append)
    stages = [key for key, _ in itertools.groupby((r.message, r.stage) for r in reports)]
    assert stages == list(itertools.product(("target", "good"), ("check", "load", "measure")))
    read = [r for r in reports if (r.message, r.stage) == ("target", "load")]
    assert [r.done for r in read] == sorted(r.done for r in read)
    assert read[0].done < read[-1].done == read[-1].total == files["target"].stat().st_size


@pytest.mark.parametrize("stage", ["check", "load", "measure"])
def test_a_callback_that_raises_cancels_the_load(load, files, stage):
    def progress(report):
        if report.stage == stage:
            raise KeyError(stage)

    with pytest.raises(KeyError, match=stage):
        load(files["target"], progress=progress)


def test_progress_must_be_a_function(files):
    with pytest.raises(localspec.OptionError, match="progress"):
        localspec.load(files["target"], progress=True)
