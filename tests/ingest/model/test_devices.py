"""Machines that this one is not, as their drivers, limits and errors present them."""

import os
import resource
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from neuroncat import NeuroncatError
from neuroncat.ingest.model import devices, host_memory

GB = 10**9
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that answers each field of a query as NVIDIA's does."""

    def install(version):
        script = tmp_path / "nvidia-smi"
        script.write_text(
            f'#!/bin/sh\necho "${{1#*=}}" | sed "s/,/, /; s/name/Tesla T4/; s/driver_version/{version}/"\n'
        )
        script.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._warn_once.cache_clear()
    return install


@without_a_gpu
def test_a_gpu_that_torch_cannot_use_is_pointed_out_once(driver, monkeypatch, caplog):
    driver("535.104.05")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    reason = "built for CUDA 13.0, and cannot use the Tesla T4 with driver 535.104.05"
    assert [devices.find_device(name).type for name in (None, "auto", None)] == ["cpu"] * 3
    [warning] = caplog.messages
    assert "the CPU will do the work" in warning and reason in warning
    with pytest.raises(NeuroncatError, match=reason):
        devices.find_device("cuda")


@without_a_gpu
def test_a_gpu_that_the_user_does_not_want_is_not_mentioned(driver, monkeypatch, caplog):
    driver("535.104.05")
    devices.find_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.find_device(None)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("version", "older_build"), [("535.104.05", True), ("580.65.06", False), ("failed", False)]
)
def test_make_installs_a_torch_that_suits_the_driver(driver, tmp_path, version, older_build):
    driver(version)
    dry_run = ["make", "--just-print", "install", f"VENV={tmp_path / 'venv'}"]
    steps = subprocess.check_output(dry_run, cwd=Path(__file__).parents[3], text=True)
    assert ("whl/cu126 torch" in steps) == older_build


def test_auto_on_apple_silicon_is_the_cpu(monkeypatch, caplog):
    devices._warn_once.cache_clear()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert list(devices.placement(devices.find_device("auto"), True, None, 1000)["max_memory"]) == ["cpu"]
    assert "the CPU will do the work: device 'mps' cannot be used" in caplog.text


def test_a_command_that_runs_a_model_names_its_device_once(command, catalog):
    code, _, err = command("explain", "3 + 4", "--live", "--device", "cpu", "--db", catalog.path)
    assert (code, err.count("Running on cpu in float32.")) == (0, 1)
    assert "Running on" not in command("explain", "3 + 4", "--db", catalog.path)[2]


@without_a_gpu
def test_the_check_does_not_pass_the_cpu_off_as_a_gpu(command):
    code, out, err = command("check-device")
    assert (code, out) == (1, "") and "no GPU to check: set --device to cpu" in err


@pytest.mark.parametrize(
    ("reserved", "on_first"),
    [(0, 32 * GB), (15 * GB, 25 * GB), (50 * GB, 0)],
    ids=["ablate", "ingest", "full"],
)
def test_a_spread_model_leaves_room_and_gets_what_torch_has_cached(monkeypatch, reserved, on_first):
    """Each GPU has 10 GB free, and 30 GB more in torch's cache from the revision before."""
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * GB, 41 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 31 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: GB)
    monkeypatch.setattr(host_memory, "available", lambda: 100 * GB)
    rooms = devices.placement(torch.device("cuda:0"), True, None, reserved)["max_memory"]
    assert rooms == {0: on_first, 1: 32 * GB, "cpu": 80 * GB}


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/memory.current": "5000",
            "sys/fs/cgroup/job/step/memory.stat": "anon 5000",
            "sys/fs/cgroup/job/memory.max": "9000",
            "sys/fs/cgroup/job/memory.current": "8000",
            "sys/fs/cgroup/job/memory.stat": "anon 6000\nactive_file 500\ninactive_file 1500",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "8000",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 2000",
        },
    ],
    ids=["a SLURM job under version 2", "a container under version 1"],
)
def test_free_memory_is_what_the_control_group_leaves(tmp_path, files):
    assert host_memory.available(tmp_path) > 10**6
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.available(tmp_path) == 3000


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces this limit")
def test_free_memory_is_what_ulimit_leaves():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GB // 5, before[1]))
    try:
        free = devices.free_bytes(devices.CPU)
        with pytest.raises(NeuroncatError, match="out of memory"), devices.refusing_when_full():
            torch.empty(GB, dtype=torch.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert free == pytest.approx(GB // 5, rel=0.1)


@pytest.mark.parametrize(
    ("error", "full"),
    [
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (MemoryError("Unable to allocate 8 GiB for an array"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_out_of_memory_in_other_words(error, full):
    with pytest.raises(NeuroncatError if full else RuntimeError), devices.refusing_when_full():
        raise error
