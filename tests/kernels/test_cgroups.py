"""A container's limits, from files laid out as Linux shows them."""

import os

import pytest

from attnd_kernels import cgroups

V1 = "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n"
V1_FILES = {"cpu/{}cpu.cfs_quota_us": "250000", "cpu/{}cpu.cfs_period_us": "100000"}
V1_FILES["memory/{}memory.limit_in_bytes"] = "1000000"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "150000 100000", "memory.max": "1000000"}, 2, 1000000),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/pod/app\n", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "400000 100000"}, 1, None),
        (V1, {name.format(""): text for name, text in V1_FILES.items()}, 3, 1000000),
        (V1, {name.format("docker/abc/"): text for name, text in V1_FILES.items()}, 3, 1000000),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
        ("", {}, 64, None),
    ],
)
def test_limits(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert cgroups.usable_cores() == cores
    assert cgroups.usable_memory() == (memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
