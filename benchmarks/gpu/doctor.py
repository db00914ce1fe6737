"""The stage that runs the checks of `localspec doctor --report`."""

import sys

from benchmarks.gpu.workplace import Workplace
from localspec.doctor import report, runner
from localspec.doctor.privacy import Redactor
from localspec.doctor.results import CheckResult


def run(place: Workplace) -> None:
    results: list[CheckResult] = []
    runner.run_checks(results, seconds=0 if place.small else runner.SECONDS)
    print(report.markdown(results, Redactor.of_this_machine()))
    if place.backend != "cpu" and not results[0].gpus:
        sys.exit(f"llama.cpp's {place.backend} back end sees no GPU. Check the driver.")
    sys.exit(any(result.is_bad for result in results))
