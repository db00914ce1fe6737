"""The runner runs the checks in order, and shares the time out among them."""

import time
from collections.abc import Callable, Sequence

from localspec.doctor import process
from localspec.doctor.results import GGML_KERNELS, OUR_KERNELS, Check, CheckResult
from localspec.doctor.scratch import scratch_folder

SECONDS = 120.0
_MIN_SHARE = 0.1
MACHINE = Check("The machine", "localspec.doctor.machine:describe")
TOOLS = Check("A tool call and a schema", "localspec.doctor.tools:check")


def checks_for(gpus: Sequence[str]) -> list[Check]:
    """Lists the checks. GPUs come last, as a driver that compiles kernels may use up the time."""
    checks = [TOOLS]
    for device in (OUR_KERNELS, GGML_KERNELS, *gpus):
        checks += [
            Check(f"Speculation on {device}", "localspec.doctor.speculation:check", device),
            Check(f"Passes on {device}", "localspec.doctor.passes:measure", device),
        ]
    return checks


def run_checks(
    results: list[CheckResult],
    seconds: float,
    stepped: Callable[[Check, str], object] = lambda *_: None,
    finished: Callable[[CheckResult], object] = lambda _: None,
) -> None:
    """Appends each result as its check starts, so that Ctrl+C leaves the caller those so far."""

    def run(check: Check, share: float) -> CheckResult:
        hung = any(each.state == "hung" and each.check.device == check.device for each in results)
        results.append(result := CheckResult(check))
        if hung and check.device:
            result.state, result.summary = "skipped", "An earlier check hung on this device."
        else:
            stepped(check, "starting")
            process.run(result, folder, share, lambda doing: stepped(check, doing))
        finished(result)
        return result

    deadline = time.monotonic() + seconds
    with scratch_folder() as folder:
        waiting = checks_for(run(MACHINE, seconds).gpus)
        for done, check in enumerate(waiting):
            share = (deadline - time.monotonic()) / (len(waiting) - done)
            run(check, max(share, _MIN_SHARE * seconds))
