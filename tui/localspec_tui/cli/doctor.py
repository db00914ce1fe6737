"""`localspec doctor`: checks the build and the machine."""

from typing import Annotated

import typer

import localspec
from localspec_registry import folders
from localspec_registry.progress import size_text
from localspec_tui.cli.loads import with_settings
from localspec_tui.cli.output import print_table, say
from localspec_tui.cli.parameters import LoadKeywords, OptionalModel, loads_a_model
from localspec_tui.cli.show import print_plan

_REPORT = typer.Option(
    "--report",
    help="Test and time this machine for about two minutes, and write a file for a bug report. "
    "The argument then names that file. [default: localspec-report.md]",
)


@loads_a_model
def doctor(
    loading: LoadKeywords, model: OptionalModel = None, report: Annotated[bool, _REPORT] = False
) -> None:
    """Check the build and the machine, and show where a model would go."""
    if report:
        from localspec_tui.cli.doctor_report import write_report

        if loading:
            raise typer.BadParameter("--report tries each device, and takes no load options.")
        write_report(model)
        return

    from localspec.api.internal import devices, diagnosis, hardware, kernels, native

    ours = kernels.start()
    gpus = [
        (
            f"GPU {gpu.name}",
            f"{gpu.description}, {size_text(gpu.free)} of {size_text(gpu.total)} free",
        )
        for gpu in devices.gpus()
    ]
    print_table(
        ("localspec", f"{localspec.__version__}, on llama-cpp-python {native.VERSION}"),
        [
            ("Back ends", ", ".join(devices.backends())),
            ("CPU", f"{hardware.processor()}, {hardware.default_threads()} threads"),
            ("Kernels", ours.name if isinstance(ours, kernels.Kernels) else "llama.cpp's"),
            ("Memory", size_text(hardware.total_memory())),
            *(gpus or [("GPU", "none in use")]),
            ("Models", folders.models()),
            ("Chats", folders.data() / "chats.sqlite"),
            ("Settings", folders.config() / "settings.toml"),
            ("Cache", folders.cache()),
        ],
    )
    findings = diagnosis.examine()
    for finding in findings:
        say(f"\n{finding.problem}" + (f"\n  {finding.command}" if finding.command else ""))
    if not findings:
        say("\nThe build suits this machine.")
    model, loading = with_settings(model, loading)
    if model:
        say()
        print_plan(model, loading)
