import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localspec
from localspec.loading import diagnosis, hardware
from localspec.loading.capacity import Capacity
from localspec.loading.placement import GPU_RESERVE, Demand, Device, Footprint, place

GB = 1 << 30


def model(name, gigabytes, layers=32, **options):
    size = int(gigabytes * GB)
    footprint = Footprint((size // layers,) * layers, size // 20, size // 20, 0, size // 50)
    return Demand(name, footprint, **options)


def gpu(gigabytes, **options):
    return Device("GPU0", "a GPU", int(gigabytes * GB), int(gigabytes * GB), **options)


DRAFT = model("draft", 0.7, required=False)


def test_a_roomy_gpu_takes_both():
    plan = place(model("8b", 5), [DRAFT], [gpu(12)], 32 * GB)
    assert (plan.target.layers, plan.drafts[0].layers, plan.notes) == (33, 33, ())


def test_a_small_draft_may_displace_target_layers():
    alone = place(model("14b", 9), [], [gpu(6)], 32 * GB)
    plan = place(model("14b", 9), [DRAFT], [gpu(6)], 32 * GB)
    assert plan.drafts[0].layers == 33
    assert 0 < plan.target.layers < alone.target.layers < 33
    assert "layers of 14b fit" in plan.notes[0]


def test_a_draft_that_would_displace_too_much_runs_on_the_cpu():
    cache_heavy = dataclasses.replace(DRAFT.footprint, compute=GB)
    plan = place(model("8b", 5), [Demand("draft", cache_heavy)], [gpu(6)], 32 * GB)
    assert (plan.target.layers, plan.drafts[0].layers) == (33, 0)
    assert "runs on the CPU" in plan.notes[0]


def test_unified_memory_counts_once():
    assert place(model("14b", 9), [], [gpu(5.3)], 8 * GB).target.layers
    with pytest.raises(localspec.LoadError, match=r"needs 10\.8 GB.*7\.7 GB"):
        place(model("14b", 9), [], [gpu(5.3, unified=True)], 8 * GB)


def test_an_automatic_draft_is_dropped_where_a_named_one_is_an_error():
    plan = place(model("8b", 6), [DRAFT], [], 8 * GB)
    assert plan.drafts == (None,)
    assert "left out" in plan.notes[0]
    with pytest.raises(localspec.LoadError, match="smaller draft"):
        place(model("8b", 6), [model("draft", 0.7)], [], 8 * GB)


@pytest.mark.parametrize(("asked", "given"), [(0, 0), (7, 7), (999, 33), (-1, 33), ("all", 33)])
def test_explicit_layers_win(asked, given):
    plan = place(model("a", 9, layers=32), [], [gpu(2)], 32 * GB)
    assert plan.target.layers < 7
    target = dataclasses.replace(model("a", 9), layers=asked)
    plan = place(target, [dataclasses.replace(DRAFT, layers=asked)], [gpu(2)], 32 * GB)
    assert plan.target.layers == plan.drafts[0].layers == given


def test_a_worker_takes_target_layers_and_never_the_draft():
    worker = Device("RPC0", "far", 16 * GB, 16 * GB, remote=True)
    plan = place(model("32b", 18), [DRAFT], [worker, gpu(6)], 8 * GB)
    assert [device.name for device, _ in plan.target.shares] == ["RPC0", "GPU0"]
    assert plan.target.layers == 33
    assert [device.name for device, _ in plan.drafts[0].shares] == ["GPU0"]


@given(st.floats(0.5, 20), st.floats(0.1, 3), st.lists(st.floats(0, 16), max_size=2))
def test_no_device_is_overfilled(target_size, draft_size, memories):
    devices = [dataclasses.replace(gpu(size), name=f"GPU{n}") for n, size in enumerate(memories)]
    demands = [model("t", target_size), model("d", draft_size)]
    plan = place(demands[0], demands[1:], devices, 64 * GB)
    used = dict.fromkeys(devices, 0)
    for demand, offload in zip(demands, (plan.target, *plan.drafts), strict=True):
        layers = list(demand.footprint.layers)
        for device, count in reversed(offload.shares):
            used[device] += sum(layers.pop() for _ in range(count)) + demand.footprint.compute
    assert all(size <= max(0, device.free - GPU_RESERVE) for device, size in used.items())


def test_a_model_that_cannot_fit_is_refused_before_loading(files, monkeypatch):
    monkeypatch.setattr(hardware, "total_memory", lambda: 100_000)
    with pytest.raises(localspec.LoadError, match=r"needs .* room for 90 kB"):
        localspec.load(files["target"])


def test_container_limits_are_respected(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(hardware, "_fast_cores", int)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(12), raising=False)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert hardware.default_threads() == 8
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(6))
    assert hardware.default_threads() == 6
    (tmp_path / "cpu.max").write_text("350000 100000")
    (tmp_path / "memory.max").write_text("123456")
    assert (hardware.default_threads(), hardware.total_memory()) == (3, 123456)


def test_efficiency_cores_get_no_threads(tmp_path, monkeypatch):
    """Three performance cores of two threads each, and four efficiency cores."""
    for cpu in range(10):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(
            f"{cpu & 6}-{cpu | 1}" if cpu < 6 else f"{cpu}"
        )
    (tmp_path / "cpu_core").mkdir()
    (tmp_path / "cpu_core/cpus").write_text("0-3,5\n")
    for name in ("DEVICES", "CGROUP"):
        monkeypatch.setattr(hardware, name, tmp_path)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 10 if logical else 7)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(10), raising=False)
    assert hardware.default_threads() == 3


def test_the_recommendation_grows_with_the_machine():
    machines = (Capacity(0, 3e9), Capacity(0, 30e9), Capacity(8e9, 30e9), Capacity(16e9, 40e9))
    names = [machine.recommend().name.rpartition("-")[0] for machine in machines]
    assert names == ["qwen3:1.7b", "qwen3:4b-instruct", "qwen3:8b", "qwen3:14b"]


@pytest.mark.parametrize(
    ("vendor", "shell", "start"),
    [
        ("NVIDIA", "fish", 'env CMAKE_ARGS="-DGGML_CUDA=on'),
        ("NVIDIA", "pwsh", '$env:CMAKE_ARGS = "-DGGML_CUDA=on'),
        ("AMD", "cmd", 'set "CMAKE_ARGS=-DGGML_VULKAN=on'),
        ("Apple", "zsh", 'env CMAKE_ARGS="-DGGML_METAL=on'),
    ],
)
def test_an_unused_gpu_gets_the_command_for_this_shell(vendor, shell, start):
    [finding] = diagnosis.diagnose(["CPU", "RPC"], False, [vendor], shell, "1.2.3")
    assert finding.command.startswith(start)
    assert finding.command.endswith("llama-cpp-python==1.2.3")


def test_other_findings():
    assert diagnosis.diagnose(["CUDA", "RPC", "CPU"], True, ["NVIDIA"], "sh", "1") == []
    assert "driver" in diagnosis.diagnose(["CUDA", "CPU"], False, ["NVIDIA"], "sh", "1")[0].problem
    [no_rpc] = diagnosis.diagnose(["CUDA", "CPU"], True, ["NVIDIA"], "sh", "1")
    assert "-DGGML_CUDA=on -DGGML_RPC=on" in no_rpc.command


def test_what_a_container_already_holds_is_not_available(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("8000000\n")
    (tmp_path / "memory.stat").write_text("anon 5000000\nfile 2000000\nanon_thp 1\n")
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    assert hardware.available_memory() == 3_000_000
