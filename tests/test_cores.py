import os

import pytest

from ortkiln import cores

V1 = "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/\n"


def v1_quota(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, 6, id="no cgroups"),
        pytest.param("0::/\n", {"cpu.max": "max 100000\n"}, 6, id="v2 without a quota"),
        pytest.param("0::/\n", {"cpu.max": "150000 100000\n"}, 2, id="v2 container"),
        pytest.param("0::/\n", {"cpu.max": "900000 100000\n"}, 6, id="quota above the mask"),
        pytest.param("0::/a/b:c\n", {"a/b:c/cpu.max": "1000 100000\n"}, 1, id="v2 own group"),
        pytest.param("0::/a/b\n", {"a/cpu.max": "3 1", "a/b/cpu.max": "4 1", "c/cpu.max": "1 1"}, 3, id="v2 parent"),
        pytest.param(V1, v1_quota(".", 400000), 4, id="v1 container"),
        pytest.param(V1, v1_quota(".", -1) | v1_quota("docker/abc", 200000) | v1_quota("other", 1), 2, id="v1 host"),
    ],
)
def test_the_tightest_of_the_mask_and_the_quotas_counts(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)), raising=False)

    assert cores.usable_cores() == expected
