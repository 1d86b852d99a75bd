"""Building with the compiler that a machine has, or doing without. ``make test-compilers`` tries several."""

import ctypes
import itertools
import os
import re
import shlex
import sys
import warnings
from pathlib import Path

import pytest
import torch

import curvgan
from curvgan import optim
from curvgan._compiler.codegen import inductor
from curvgan._compiler.runtime import plan
from curvgan._kernels import building, disk_cache, native, toolchain
from tests.helpers import compiling, games, oracles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
needs_our_cpp = pytest.mark.skipif(not toolchain.builds_here(), reason="our C++ is not built on Windows")


def answering(number):
    return f'extern "C" int answer() {{ return {number}; }}'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(building, "_library", building._library.__wrapped__)  # each load is as in a new process
    return tmp_path / "cache" / "curvgan"


def script(path, body):
    """A compiler that runs these lines first."""
    real = toolchain.compiler()
    path.write_text(f'#!/bin/sh\n{body}\nexec {shlex.join([real.program, *real.options])} "$@"\n')
    path.chmod(0o700)
    return str(path)


def warning_of_a_compiled_step():
    """The step itself must be right."""
    game = games.scalar_game(lambda x, y: x * y)
    optimizer = optim.CGD(game, lr=1.0)
    optimizer.compile(strict=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", curvgan.CurvganWarning)
        optimizer.step(), optimizer.step()
    assert oracles.weights(game).tolist() == pytest.approx([-0.5, 0.5])
    assert curvgan.explain(optimizer).compiled_calls == 1
    return "\n".join(str(own.message) for own in caught if issubclass(own.category, curvgan.CurvganWarning))


@needs_our_cpp
def test_a_library_is_built_once_for_all_processes_and_again_if_damaged(cache, monkeypatch):
    builds, build = [], toolchain.CppCompiler.build
    building.threading_of(toolchain.compiler())
    monkeypatch.setattr(toolchain.CppCompiler, "build", lambda *given: builds.append(1) or build(*given))
    assert ([building.load_cpp(answering(number)).answer() for number in (6, 7, 6, 7)], len(builds)) == ([6, 7] * 2, 2)
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert (building.load_cpp(answering(6)).answer(), len(builds)) == (6, 3)


@needs_our_cpp
def test_another_compiler_or_other_options_get_nothing_from_the_cache(cache, tmp_path, monkeypatch):
    one, other = (script(tmp_path / f"c++ {number}", f'set -- -DNUMBER={number} "$@"') for number in (1, 2))
    found = []
    for command in (one, other, f"{shlex.quote(one)} -UNUMBER -DNUMBER=3", one):
        monkeypatch.setenv("CXX", command)
        found.append((building.load_cpp(answering("NUMBER")).answer(), disk_cache.read("plan", "key")))
        disk_cache.write("plan", "key", b"stored")
    assert found == [(1, None), (2, None), (3, None), (1, b"stored")]


@needs_our_cpp
def test_a_compiler_that_is_upgraded_in_place_counts_as_another(cache, tmp_path, monkeypatch):
    upgraded = tmp_path / "upgraded"
    monkeypatch.setenv("CXX", script(tmp_path / "c++", f'[ "$1" = --version ] && [ -e "{upgraded}" ] && echo new'))
    disk_cache.write("kernel", "key", b"stored")
    assert disk_cache.read("kernel", "key")
    upgraded.touch()
    toolchain._compiler_called.cache_clear()
    assert disk_cache.read("kernel", "key") is None


@needs_our_cpp
def test_threads_are_used_where_there_is_openmp_and_done_without_elsewhere(cache, tmp_path, monkeypatch):
    source = f"using T = float;\n{native.files(native.__package__).joinpath('common.h').read_text()}"
    source += """extern "C" int last_thread() {
      int last = 0;
      #pragma omp parallel for num_threads(2) reduction(max : last)
      for (int i = 0; i < 2; i++) last = omp_get_thread_num();
      return last;
    }"""
    has_openmp = "without_openmp" not in os.environ.get("CXX", "")
    assert building.load_cpp(source).last_thread() == has_openmp
    monkeypatch.setenv("CXX", script(tmp_path / "c++", 'case "$* " in *"-fopenmp "*) exit 1;; esac'))
    assert building.load_cpp(source).last_thread() == 0
    assert "on one thread" in building.described_compiler()


@needs_our_cpp
@pytest.mark.parametrize("kind", ["int", "unsigned", "long", "unsigned long"])
def test_threads_share_a_loop_of_any_length_and_with_many_variables(kind):
    names = [f"v{number}" for number in range(40)]
    source = f"""extern "C" int total(int count, int threads, int* seen) {{
      int sum = 0, {", ".join(f"{name} = threads" for name in names)};
      #pragma omp parallel for num_threads(threads) reduction(+ : sum)
      for ({kind} i = 0; i < count; i++) seen[i]++, sum += {" + ".join(names)};
      return sum;
    }}"""
    total = building.load_cpp(source).total
    for count, threads in itertools.product((0, 1, 2, 7, 30), (1, 2, 5)):
        seen = (ctypes.c_int * 31)()
        assert total(count, threads, seen) == 40 * count * threads
        assert list(seen) == [1] * count + [0] * (31 - count)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_second_runtime_of_openmp_is_loaded():
    assert native.library_of("layout", torch.float32) is not None
    assert len(set(re.findall(r"/\S*lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))) == 1


@needs_our_cpp
@pytest.mark.parametrize("name", ["my cache", "O'Brien", 'a "b" $(c) ;d', "Zoë"])
def test_any_path_will_do_for_the_cache(name, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / name))
    assert warning_of_a_compiled_step() == ""
    assert list((tmp_path / name / "curvgan").glob("library-*"))


@pytest.mark.slow
@needs_our_cpp
def test_also_where_inductor_generates_the_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", named := str(tmp_path / "O'Brien's cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiling.as_on_a_gpu(monkeypatch)
    assert warning_of_a_compiled_step() == ""
    assert list((tmp_path / "curvgan" / "inductor").rglob("*.so"))
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == named


@needs_our_cpp
def test_a_missing_compiler_costs_speed_only_and_is_named(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "CXX is 'no-such-compiler', which does not run" in warning_of_a_compiled_step()
    monkeypatch.delenv("CXX")
    monkeypatch.setattr(toolchain, "_USUAL_NAMES", ("no-g++", "no-clang++"))
    assert "No C++ compiler was found. Install no-g++ or no-clang++" in warning_of_a_compiled_step()


@needs_our_cpp
def test_a_compiler_that_fails_is_quoted_and_not_called_missing(cache, tmp_path, monkeypatch):
    body = '[ "$1" = --version ] || { echo "fatal error: stdint.h: no such file" >&2; exit 4; }'
    monkeypatch.setenv("CXX", script(tmp_path / "c++", body))
    monkeypatch.setattr("curvgan.optim._updates.native.library_of", native.library_of.__wrapped__)
    told = warning_of_a_compiled_step()
    assert told.count("ended with the status 4") == told.count("stdint.h: no such file") == 2
    assert "A kernel of curvgan's could not be built" in told
    assert "No machine code" in told


@pytest.mark.parametrize("works", [True, False])
def test_on_windows_inductor_takes_over_and_the_message_names_its_compiler(works, cache, monkeypatch):
    def compile_graph(module, inputs):
        compiled.append(module)
        if not works:
            raise RuntimeError("Compiler: cl is not found.")
        return module.forward

    compiled = []
    for module in (toolchain, plan):
        monkeypatch.setattr(module, "builds_here", lambda: False)
    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    assert native.library_of.__wrapped__("direct", torch.float32) is None
    told = warning_of_a_compiled_step()
    assert compiled
    assert told == "" if works else "Microsoft's C++ compiler" in told and "cl is not found" in told


def test_on_a_mac_clang_borrows_pytorchs_openmp(monkeypatch):
    """Linking another copy would abort the process."""
    monkeypatch.setattr(sys, "platform", "darwin")
    ways = building.ways_to_thread(toolchain.CppCompiler("clang++", (), "Apple clang version 17.0.0"))
    assert [way.flags for way in ways] == [("-Xclang", "-fopenmp", "-undefined", "dynamic_lookup")]
