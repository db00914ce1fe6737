"""The machine check lists the system, the build of llama.cpp and the GPUs."""

import os
import platform
import sysconfig

import psutil

import localspec
from localspec.backend import kernels
from localspec.backend.ffi import devices, native
from localspec.doctor.job import Job
from localspec.doctor.models import start_llama_cpp
from localspec.loading import diagnosis, hardware
from localspec_registry.progress import size_text

# The report names the environment variables that start in these ways.
_PREFIXES = ("CUDA_VISIBLE", "GGML_", "HIP_VISIBLE", "HSA_", "LLAMA_", "LOCALSPEC_", "OMP_", "VK_")
_SET_BY_US = ("GGML_NO_BACKTRACE", "LOCALSPEC_HOME")


def describe(job: Job) -> str:
    free, total = size_text(hardware.available_memory()), size_text(hardware.total_memory())
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} threads"
    variables = sorted(n for n in os.environ if n.startswith(_PREFIXES) and n not in _SET_BY_US)
    job.write(
        f"- localspec {localspec.__version__}, llama-cpp-python {native.VERSION}, "
        f"Python {platform.python_version()} for {sysconfig.get_platform()}",
        f"- System: {_system()}, {platform.machine()}",
        f"- CPU: {hardware.processor()}, {cores}",
        f"- Memory: {free} of {total} free",
        f"- Power: {_power()}",
        f"- Variables that are set: {', '.join(variables) or 'none'}",
    )
    start_llama_cpp(job)
    job.write(f"- Back ends: {', '.join(devices.backends())}")
    gpus = devices.gpus()
    for gpu in gpus:
        memory = f"{size_text(gpu.free)} of {size_text(gpu.total)} free"
        shared = ", shared" if gpu.unified else ""
        job.write(f"- GPU {gpu.name}: {gpu.description}, {memory}{shared}")
        job.send("gpu", gpu.name)
    job.step("loading localspec's libraries")
    if ours := kernels.start():
        job.write(f"- Our CPU kernels: {ours.name}")
    for finding in diagnosis.examine():
        job.note(finding.problem.partition(". ")[0] if finding.command else finding.problem)
    return f"{hardware.processor()}; {', '.join(g.description for g in gpus) or 'no GPU in use'}."


def _system() -> str:
    match platform.system():
        case "Darwin":
            return f"macOS {platform.mac_ver()[0]}"
        case "Windows":
            return f"Windows {platform.version()}"
        case name:
            # What follows the number is chosen by whoever built the kernel.
            return f"{name} {platform.release().partition('-')[0]}, {' '.join(platform.libc_ver())}"


def _power() -> str:
    """Returns the power source, since a laptop may run far slower on its battery."""
    try:
        battery = psutil.sensors_battery()
    except (AttributeError, OSError):
        return "unknown"
    return "battery" if battery and battery.power_plugged is False else "mains"
