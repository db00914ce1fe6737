"""Setting up and starting on machines that are not as they should be."""

import ast
import dataclasses
import io
import os
import runpy
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import venv as venvs
from pathlib import Path

import pytest

from localspec.backend.ffi import devices, native
from scripts import bootstrap, builds, environment, probe, source, vendored, wheels
from scripts.bootstrap import SetupOptions
from scripts.builds import Build
from tests.support.processes import free_port, localspec_command
from tests.support.systems import WINDOWS
from tests.support.wheels import HANGS, ILLEGAL, NAME, WORKS, fake_wheel, serving

LLAMA_LIBRARY = "llama.dll" if WINDOWS else "libllama.so"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"
PREBUILT_CPU, PREBUILT_CUDA = Build("cpu", "cpu"), Build("cuda", "cu130")


@pytest.fixture
def index(tmp_path, monkeypatch):
    """It stands for both the binding's indexes and pip's."""
    with serving(tmp_path / "index") as index:
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
        monkeypatch.setenv("LOCALSPEC_WHEEL_INDEX", index.url)
        yield index


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes the machine, which starts as Linux with no GPU."""

    def describe(system="Linux", chip="x86_64", nvidia=None, nvcc=None, vendor=None):
        monkeypatch.setattr(builds.platform, "system", lambda: system)
        monkeypatch.setattr(builds.platform, "machine", lambda: chip)
        monkeypatch.setattr(builds, "nvcc", lambda: nvcc)
        smi, status = tmp_path / f"nvidia-smi{'.cmd' * WINDOWS}", 18 * (nvidia == MISMATCH)
        lines = ["@echo off" if WINDOWS else "#!/bin/sh"]
        lines += [*(f"echo {line}" for line in (nvidia or "").splitlines()), f"exit {status}\n"]
        smi.write_text("\n".join(lines))
        smi.chmod(0o755)
        if vendor:
            (tmp_path / "card0/device").mkdir(parents=True)
            (tmp_path / "card0/device/vendor").write_text(f"{vendor}\n")

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(builds, "CARDS", tmp_path)
    monkeypatch.setattr(wheels, "_processor", lambda: "a processor")
    describe()
    return describe


@pytest.fixture
def venv(tmp_path, monkeypatch, index, machine):
    """A real environment that borrows this one's packages. Compiling gives a wheel that works."""
    venvs.create(tmp_path / "venv", symlinks=not WINDOWS)
    [packages] = (tmp_path / "venv").rglob("site-packages")
    borrowed = sysconfig.get_path("purelib")
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!a})")
    venv = bootstrap.Environment(tmp_path / "venv")
    venv.compiled, venv.binding = [], packages / "llama_cpp/__init__.py"

    def compile_(build, python, scratch):
        venv.compiled.append(build)
        fake_wheel(scratch, WORKS)

    monkeypatch.setattr(wheels, "_compile", compile_)
    monkeypatch.setattr(venv, "install_project", lambda: None)
    monkeypatch.setattr(bootstrap.native, "stale", list)
    return venv


def order(options, present=None):
    return " ".join(
        each.variant or f"+{each.backend}" for each in bootstrap.choices(options, present)
    )


def test_an_old_python_is_told_which_it_needs(monkeypatch):
    ast.parse(Path(bootstrap.__file__).read_bytes(), feature_version=(3, 9))
    monkeypatch.setattr(sys, "version_info", (3, 9, 6))
    with pytest.raises(SystemExit, match=r"Python 3\.11 or later"):
        runpy.run_path(bootstrap.__file__)


def test_the_set_up_reads_its_files_whatever_the_systems_code_page():
    """An ASCII locale fails on pyproject.toml as the code pages of East Asian Windows do."""
    assert not (source.ROOT / "pyproject.toml").read_bytes().isascii()
    code = "from scripts import bootstrap as b; print(b._state(b.Build('cpu')).inputs)"
    settings = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=source.ROOT, env=settings)
    assert said.decode().strip() == bootstrap._state(Build("cpu")).inputs


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, "cpu +cpu"),
        ({"vendor": "0x1234"}, "cpu +cpu"),
        ({"vendor": "0x1002"}, "vulkan cpu +cpu"),
        ({"vendor": "0x8086"}, "vulkan cpu +cpu"),
        ({"system": "Windows"}, "vulkan cpu vulkan +cpu"),
        ({"system": "Darwin", "chip": "arm64"}, "metal cpu +metal cpu +cpu"),
        ({"system": "Darwin"}, "cpu +cpu"),
        ({"nvidia": "580.65.06, 8.9"}, "cu130 vulkan cpu +cpu"),
        ({"nvidia": "580.65.06, 12.0", "nvcc": "nvcc"}, "cu130 vulkan +cuda cpu +cpu"),
        ({"nvidia": "580.65.06, 8.9\n580.65.06, 6.1"}, "cu125 vulkan cpu +cpu"),
        ({"nvidia": "551.23, 8.6"}, "cu125 vulkan cpu +cpu"),
        ({"nvidia": "520.61.05, 8.6"}, "vulkan cpu +cpu"),
        ({"nvidia": "550.54.14, 5.0"}, "vulkan cpu +cpu"),
        ({"nvidia": MISMATCH, "vendor": "0x10de", "nvcc": "nvcc"}, "vulkan cpu +cpu"),
    ],
)
def test_the_builds_that_are_tried_follow_the_machine(machine, facts, expected):
    """A plus marks one that is compiled."""
    machine(**facts)
    assert order(SetupOptions()) == expected


@pytest.mark.parametrize(
    ("options", "present", "expected"),
    [
        (SetupOptions(build="source"), None, "+cuda +cpu"),
        (SetupOptions(flags="-DX=1"), None, "+cuda +cpu"),
        (SetupOptions(build="prebuilt", develop=True), None, "cu130 vulkan cpu"),
        (SetupOptions(backend="rocm"), None, "rocm72 +rocm"),
        (SetupOptions(), Build("cpu"), "+cpu cpu"),
        (SetupOptions(develop=True), PREBUILT_CUDA, "cu130 +cuda"),
        (SetupOptions(backend="cuda"), Build("cuda"), "+cuda cu130"),
        (SetupOptions(backend="auto"), Build("cuda"), "+cuda cu130 vulkan cpu +cpu"),
        (SetupOptions(backend="auto"), Build("cpu"), "cu130 vulkan +cuda cpu +cpu"),
        (SetupOptions(build="source"), PREBUILT_CUDA, "+cuda"),
        (SetupOptions(flags="-DX=1"), PREBUILT_CUDA, "+cuda"),
    ],
)
def test_the_present_build_comes_first_unless_another_is_asked_for(
    machine, options, present, expected
):
    machine(nvidia="580.65.06, 8.9", nvcc="nvcc")
    assert order(options, present) == expected


def test_flags_last_until_others_are_given(machine):
    tuned = Build("cpu", flags="-DX=1")
    assert bootstrap.choices(SetupOptions(), tuned)[0] == tuned
    assert bootstrap.choices(SetupOptions(flags="-DX=2"), tuned) == [Build("cpu", flags="-DX=2")]


def test_a_cached_compile_comes_before_a_download_but_not_before_the_gpu(machine):
    machine(vendor="0x1002")
    fake_wheel(wheels.folder(Build("cpu")), WORKS)
    assert order(SetupOptions()) == "vulkan +cpu cpu"


def test_options_come_from_flags_and_the_environment(monkeypatch):
    for name, value in {"LOCALSPEC_BACKEND": "CUDA", "CMAKE_ARGS": "-DX"}.items():
        monkeypatch.setenv(name, value)
    options = bootstrap.read_options(["--build", "source", "--develop"])
    assert options == SetupOptions("cuda", "source", "-DX", True)
    with pytest.raises(SystemExit, match="CMAKE_ARGS cannot change a prebuilt"):
        bootstrap.read_options(["--build", "prebuilt"])
    monkeypatch.setenv("LOCALSPEC_BUILD", "quick")
    with pytest.raises(SystemExit, match="Choose from: prebuilt, source"):
        bootstrap.read_options([])


@pytest.mark.slow
def test_a_crash_moves_on_to_the_next_wheel_which_then_stays(venv, index, machine, capsys):
    machine(vendor="0x1002")
    index.offer("vulkan", ILLEGAL)
    index.offer("cpu", WORKS)
    bootstrap.set_up(venv, SetupOptions())
    assert "for Vulkan: it uses instructions that this processor lacks" in capsys.readouterr().out
    assert (venv.state().build, venv.binding.read_text()) == (PREBUILT_CPU, WORKS)
    assert not wheels.cached(Build("vulkan", "vulkan"))
    index.asked.clear()
    for options in (SetupOptions(), SetupOptions(develop=True), SetupOptions(backend="cpu")):
        bootstrap.set_up(venv, options)
    assert (capsys.readouterr().out, index.asked, venv.compiled) == ("", [], [])


@pytest.mark.parametrize(
    ("problem", "tried"),
    [(wheels.WrongProcessor, "cu130 cu132 vulkan"), (wheels.Unusable, "cu130 vulkan")],
)
def test_a_cuda_wheel_for_a_newer_processor_gives_way_to_its_neighbour(
    venv, machine, monkeypatch, problem, tried
):
    def check(gpu):
        if put[-1].backend == "cuda":
            raise problem("no")

    machine(nvidia="580.65.06, 8.9")
    put = []
    monkeypatch.setattr(wheels, "obtain", lambda *_: None)
    monkeypatch.setattr(venv, "put", lambda build, wheel: put.append(build))
    monkeypatch.setattr(venv, "_pip", lambda *_, **__: True)
    monkeypatch.setattr(venv, "check", check)
    bootstrap.set_up(venv, SetupOptions())
    assert " ".join(build.variant for build in put) == tried
    assert all(build.runtime for build in put[:-1])


@pytest.mark.parametrize(
    ("status", "stderr", "wrong_processor"),
    [
        (-4, "", True),
        (0xC000001D, "", True),
        (1, "Traceback\nOSError: [WinError -1073741795] Windows Error 0xc000001d\n", True),
        (1, "it does not load: Failed to load 'llama.dll': [WinError -1073741795]", True),
        (0xC0000005, "", False),
        (1, "it finds no GPU", False),
    ],
)
def test_an_illegal_instruction_is_known_on_every_system(status, stderr, wrong_processor):
    assert isinstance(environment.failure(status, stderr), wheels.WrongProcessor) == wrong_processor


def test_windows_without_microsofts_libraries_is_told_before_any_download(
    venv, index, machine, monkeypatch
):
    machine(system="Windows")
    monkeypatch.setattr(builds, "_WINDOWS_LIBRARIES", ("absent140.dll",))
    with pytest.raises(SystemExit, match=r"absent140\.dll.*Visual C\+\+ Redistributable"):
        bootstrap.set_up(venv, SetupOptions())
    assert index.asked == []


@pytest.mark.parametrize("develop", [False, True])
def test_other_versions_are_tried_if_the_pinned_ones_have_no_wheel(tmp_path, monkeypatch, develop):
    venv, asked = environment.Environment(tmp_path, develop), []
    monkeypatch.setattr(venv, "_pip", lambda *words: asked.append(words) or "-c" not in words)
    venv.install_packages()
    assert ["--only-binary" in words for words in asked] == [True, False]
    assert all(("pytest" in words) == develop for words in asked)


@pytest.mark.slow
def test_a_fault_in_our_own_library_is_not_blamed_on_the_wheel(venv, index, monkeypatch, tmp_path):
    index.offer("cpu", WORKS)
    monkeypatch.setenv("LOCALSPEC_KERNELS_FOLDER", str(tmp_path))
    with pytest.raises(SystemExit, match="has not been built"):
        bootstrap.set_up(venv, SetupOptions())
    assert venv.compiled == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (HANGS, "it gave no answer in 10 seconds"),
        (WORKS, "it finds no GPU"),
        ("raise OSError('libvulkan.so.1: no such file')", "it does not load: libvulkan.so.1"),
        ("damaged", "the download failed: THESE PACKAGES DO NOT MATCH THE HASHES"),
        (None, "has no llama-cpp-python=="),
    ],
    ids=["hang", "no GPU", "no driver", "damaged", "absent"],
)
def test_a_request_that_fails_leaves_the_build_that_worked(
    venv, index, monkeypatch, capsys, code, reason
):
    if code == WORKS and devices.gpus():
        pytest.skip("This build finds a GPU.")
    index.offer("cpu", f"{WORKS}# the first")
    bootstrap.set_up(venv, SetupOptions())
    before = venv.state()
    if code:
        wheel = index.offer("vulkan", code)
    if code == "damaged":
        wheel.write_bytes(wheel.read_bytes()[:-9])
    if code == HANGS:
        monkeypatch.setattr(environment, "CHECK_SECONDS", 10)
    with pytest.raises(SystemExit, match=r"The prebuilt llama\.cpp for CPU is kept"):
        bootstrap.set_up(venv, SetupOptions("vulkan", "prebuilt"))
    assert reason in capsys.readouterr().out
    assert venv.state() == before
    assert venv.binding.read_text().endswith("# the first")


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, True])
def test_an_index_that_cannot_be_reached_is_tried_once(venv, machine, monkeypatch, capsys, silent):
    machine(nvidia="580.65.06, 8.9")
    monkeypatch.setattr(wheels, "INDEX_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1] if silent else free_port()}"
        monkeypatch.setenv("LOCALSPEC_WHEEL_INDEX", url)
        bootstrap.set_up(venv, SetupOptions())
    said = capsys.readouterr().out
    assert f"{url} cannot be reached ({'timed out' if silent else 'Connection refused'})" in said
    assert said.count("Downloading") == 1
    assert venv.compiled == [venv.state().build] == [Build("cpu")]


@pytest.mark.slow
def test_a_request_to_compile_is_met_without_asking_the_index(venv, index):
    index.offer("cpu", WORKS)
    bootstrap.set_up(venv, SetupOptions(build="source"))
    assert (venv.compiled, venv.state().build, index.asked) == ([Build("cpu")], Build("cpu"), [])


@pytest.mark.parametrize("pins_changed", [False, True])
def test_a_failing_driver_is_quoted_and_an_earlier_cuda_build_kept(
    venv, index, machine, monkeypatch, capsys, pins_changed
):
    machine(nvidia=MISMATCH)
    state = bootstrap._state(Build("cuda"))
    venv.record(dataclasses.replace(state, inputs="other") if pins_changed else state)
    installs = []
    monkeypatch.setattr(venv, "install_project", lambda: installs.append(1))
    bootstrap.set_up(venv, SetupOptions())
    assert MISMATCH in capsys.readouterr().out
    assert (venv.state(), len(installs)) == (bootstrap._state(Build("cuda")), pins_changed)
    with pytest.raises(SystemExit, match="CUDA build is kept"):
        bootstrap.set_up(venv, SetupOptions(backend="auto"))
    assert (index.asked, venv.compiled, venv.binding.exists()) == ([], [], False)


def test_the_check_notices_a_wrong_product(monkeypatch):
    assert probe.multiplies(devices.cpu().handle)
    real = probe.gguf.dequantize
    monkeypatch.setattr(probe.gguf, "dequantize", lambda *arguments: 1.2 * real(*arguments))
    assert not probe.multiplies(devices.cpu().handle)


def test_the_probe_frees_what_metal_would_abort_on_at_exit(monkeypatch):
    real, cpu, made, freed = native.ggml, devices.cpu().handle, [], []

    def recording(name, *signature):
        def call(*arguments):
            result = real(name, *signature)(*arguments)
            if name in ("ggml_backend_dev_init", "ggml_init", "ggml_backend_alloc_ctx_tensors"):
                made.append(result)
            if name.endswith("_free"):
                freed.append(arguments[0])
            return result

        return call

    monkeypatch.setattr(native, "ggml", recording)
    assert probe.multiplies(cpu)
    assert (len(made), freed) == (3, made[::-1])


def test_the_source_is_used_without_unpacking_its_long_paths(index, tmp_path):
    """pip would fail on this archive, as no system takes a name of 300 characters."""
    files = {
        "ggml/CMakeLists.txt": b"set(GGML_VERSION_MAJOR 4)\nset(GGML_VERSION_MINOR 2)",
        "ggml/include/ggml.h": b"// ggml",
        f"ui/{'x' * 300}": b"",
    }
    index.folder.mkdir()
    with tarfile.open(index.folder / f"{NAME}.tar.gz", "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{NAME}/vendor/llama.cpp/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    index.list("simple", Path(archive.name))
    found = {path.name: path.read_text() for path in vendored.folder().iterdir()}
    assert found == {"ggml.h": "// ggml", "ggml-version.txt": "4.2"}
    assert os.listdir(source.unpack(tmp_path) / "vendor/llama.cpp") == ["ggml"]


@pytest.mark.slow
def test_a_damaged_source_package_is_refused(index):
    index.folder.mkdir()
    (archive := index.folder / f"{NAME}.tar.gz").write_text("whole")
    index.list("simple", archive).write_text("cut")
    with pytest.raises(source.BuildError, match="DO NOT MATCH THE HASHES"):
        vendored.folder()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux's cc")
@pytest.mark.parametrize("own", [False, True])
def test_a_cuda_build_takes_pips_libraries_only_if_it_finds_none(tmp_path, own):
    def library(path, code, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, *flags]
        subprocess.run([*command, "-xc", "-"], input=code, text=True, check=True)
        return path

    name = "libcudart.so.99"
    pips = library(tmp_path / "nvidia/cu99/lib" / name, "int whose(void) { return 1; }")
    if own:
        library(tmp_path / "toolkit" / name, "int whose(void) { return 2; }")
    needs = ("-Wl,--no-as-needed", pips, f"-Wl,-rpath,{tmp_path}/toolkit")
    llama = library(tmp_path / "libllama.so", "int nothing;", *needs)
    (tmp_path / "llama_cpp.py").write_text(f"import ctypes; lib = ctypes.CDLL({str(llama)!r})")
    code = "from localspec.backend.ffi import cuda_runtime; cuda_runtime.provide()\n"
    code += "import llama_cpp; print(llama_cpp.lib.whose())"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert int(said) == 1 + own


@pytest.mark.parametrize("command", ["doctor", "run"])
def test_a_library_that_does_not_load_is_a_plain_error(files, tmp_path, monkeypatch, command):
    (tmp_path / LLAMA_LIBRARY).write_text("no library")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    done = localspec_command(command, files["target"], stdin=b"Hi")
    assert done.returncode == 1
    assert str(tmp_path / LLAMA_LIBRARY) in done.stderr
    assert "unset LLAMA_CPP_LIB_PATH" in done.stderr
