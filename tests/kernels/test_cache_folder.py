"""Nothing is loaded from a place that another user can write to."""

import os
import subprocess
import sys
import warnings

import pytest

import curvgan
from curvgan._kernels import disk_cache
from curvgan._kernels.cache_folder import (
    cache_folder,
    inductor_in_a_safe_folder,
    pytorchs_folder,
    replace_an_impossible_folder,
)

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
with_unix_owners = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such bits")
as_root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid(), reason="only root can give a file away")


@pytest.fixture
def named(tmp_path, monkeypatch):
    """The folder that the variable names, with one entry."""
    monkeypatch.setenv(VARIABLE, str(folder := tmp_path / "outer" / "named"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    disk_cache.write("plan", "key", b"stored")
    assert disk_cache.read("plan", "key") == b"stored"
    return folder


def assert_passed_over(named, cause):
    with pytest.warns(curvgan.CurvganWarning, match=cause) as caught:
        assert disk_cache.read("plan", "key") is None
    disk_cache.write("plan", "key", b"new")  # which does not warn again
    assert disk_cache.read("plan", "key") == b"new"
    assert cache_folder() == named.parents[1] / "home" / "curvgan"
    assert VARIABLE in str(caught[0].message)


def test_the_folder_is_pytorchs(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv(VARIABLE, str(tmp_path))
    assert str(pytorchs_folder()) == cache_dir()
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("LOGNAME", "domain\\a user")
    assert str(pytorchs_folder()) == default_cache_dir()


@with_unix_owners
@pytest.mark.parametrize("part", ["curvgan", ".", ".."])
def test_a_folder_that_others_can_write_to_is_passed_over(part, named):
    (named / part).chmod(0o777)
    assert_passed_over(named, "another user owns .* or can write to it")


@as_root
@pytest.mark.parametrize("part", ["curvgan", ".", ".."])
@pytest.mark.parametrize(("owner", "group", "mode"), [(4321, 0, 0o755), (0, 4321, 0o775)])
def test_so_is_one_of_another_user_or_of_a_shared_group(part, owner, group, mode, named):
    os.chown(named / part, owner, group)
    (named / part).chmod(mode)
    assert_passed_over(named, "another user")


@with_unix_owners
def test_and_a_link_to_such_a_folder(named, tmp_path):
    (named / "curvgan").rename(elsewhere := tmp_path / "elsewhere").chmod(0o777)
    (named / "curvgan").symlink_to(elsewhere)
    assert_passed_over(named, "another user")


@with_unix_owners
def test_a_sticky_parent_will_do_but_not_for_inductor(named):
    named.chmod(0o1777)
    assert disk_cache.read("plan", "key") == b"stored"
    with inductor_in_a_safe_folder():
        assert pytorchs_folder() == named.parents[1] / "home" / "curvgan" / "inductor"
    assert pytorchs_folder() == named


@as_root
def test_a_group_of_this_user_alone_may_write(named):
    named.chmod(0o775)
    assert disk_cache.read("plan", "key") == b"stored"


@with_unix_owners
def test_new_folders_are_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "a" / "b"))
    before = os.umask(0)
    try:
        replace_an_impossible_folder()
        disk_cache.write("plan", "key", b"stored")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0] * 4


@with_unix_owners
def test_an_entry_that_others_can_write_to_counts_as_missing(named):
    next((named / "curvgan").iterdir()).chmod(0o666)
    assert disk_cache.read("plan", "key") is None


def test_with_no_usable_folder_the_cache_lasts_for_the_process(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv(VARIABLE, str(file / "named"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(file / "home"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        disk_cache.write("plan", "key", b"stored")
        assert disk_cache.read("plan", "key") == b"stored"
    assert ["cannot be made" in str(own.message) for own in caught] == [True]


@pytest.mark.slow
def test_a_folder_that_cannot_be_made_does_not_stop_a_program(tmp_path):
    (file := tmp_path / "file").touch()
    program = """
import curvgan, torch
x = torch.ones(3, requires_grad=True)
optimizer, loss = torch.optim.SGD([x], 0.25), curvgan.compile(lambda x: x.square().sum())
for _ in range(3):
    optimizer.zero_grad(), loss(x).backward(), optimizer.step()
print(x.tolist(), curvgan.explain(loss).compiled_calls)
"""
    environment = os.environ | {VARIABLE: str(file / "named"), "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == "[0.125, 0.125, 0.125] 2", result.stderr
    assert result.stderr.count("cannot be made") == 1
