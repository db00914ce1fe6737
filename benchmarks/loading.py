"""Time and peak memory of a process that loads a pair and writes 32 tokens, with warm files.

A first run has an empty cache, and a later one has what the first left. Figures are medians.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from localspec_registry import library

CHILD = """
import json, resource, sys, time
began = time.perf_counter()
import localspec
with localspec.load(sys.argv[1], sys.argv[2], kernels=sys.argv[3]) as model:
    loaded = time.perf_counter()
    model.chat("Why is the sky blue?", temperature=0, max_tokens=32).text()
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print(json.dumps([loaded - began, time.perf_counter() - began, peak / 1e6]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draft")
    parser.add_argument("models", nargs="+")
    arguments, installed = parser.parse_args(), library.scan()
    draft = library.resolve(arguments.draft, installed).path
    for name in arguments.models:
        command = [sys.executable, "-c", CHILD, library.resolve(name, installed).path, draft]
        runs = {}
        for kernels in ["auto", "off"] * 3:
            with tempfile.TemporaryDirectory() as home:
                for turn in ("first", "later") if kernels == "auto" else ("first",):
                    environment = os.environ | {"LOCALSPEC_HOME": home}
                    printed = subprocess.check_output([*command, kernels], env=environment)
                    runs.setdefault((kernels, turn), []).append(json.loads(printed))
        for (kernels, turn), figures in runs.items():
            load, whole, peak = map(statistics.median, zip(*figures, strict=True))
            print(f"{name}, kernels {kernels}, {turn} run: load {load:.1f} s,", end=" ")
            print(f"all {whole:.1f} s, peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
