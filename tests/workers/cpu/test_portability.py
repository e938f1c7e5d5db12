"""The forms and compilers that this machine does not use itself, and an install with no compiler.

kernel_driver.cpp runs each form on the same inputs. The portable form, which test_kernels.py checks, is the reference.
On Debian the tools are in clang, g++-aarch64-linux-gnu, qemu-user and libsimde-dev.
"""

import functools
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pybind11
import pytest

from hwspec.workers.cpu import kernels

pytestmark = pytest.mark.xdist_group("portability")

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SOURCES = ROOT / "hwspec/workers/cpu/csrc"
STRICT = ["-std=c++17", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra", "-Werror", "-iquote", SOURCES]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="module")
def build_driver(tmp_path_factory):
    """Builds the driver with one form, to which `flags` apply. Each compiler compiles the other files only once."""

    @functools.cache
    def shared_objects(compiler):
        folder = tmp_path_factory.mktemp("objects")
        sources = HERE / "kernel_driver.cpp", SOURCES / "pool.cpp", SOURCES / "memory.cpp"
        run(tool(compiler), *STRICT, "-c", *sources, cwd=folder)
        return list(folder.iterdir())

    def build(compiler, form, *flags, source=None):
        driver = tmp_path_factory.mktemp(form) / "driver"
        inputs = source or SOURCES / f"simd/{form}.cpp", *shared_objects(compiler)
        run(tool(compiler), *STRICT, *flags, f"-D{form}_kernels=tested_kernels", *inputs, "-o", driver)
        return driver

    return build


def results(*command):
    lines = map(str.split, run(*command).splitlines())
    return {name: np.array(values, dtype=np.float32) for name, *values in lines}


@pytest.fixture(scope="module")
def expected(build_driver):
    return results(build_driver("c++", "portable", "-O0"))


def assert_agrees(actual, expected):
    assert list(actual) == list(expected)
    assert "sample" in actual, "the driver ran to its end"
    assert actual["coded-patterns"].tolist() == [2**16, 2**16]
    for name, values in actual.items():
        exact = name.startswith(("embed", "cutoff", "sample"))
        # A key that differs in its last bit can round to the next integer.
        share = 2e-3 if name.startswith("attention-int8") else 1e-5
        tolerance = 0 if exact else share * np.nanmax(np.abs(expected[name]))
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=tolerance, err_msg=name)
        np.testing.assert_array_equal(values, actual[name.removesuffix("/chunked")], err_msg=name)


@pytest.mark.parametrize(("form", "cpu"), [("neon", "cortex-a53"), ("neon_dotprod", "neoverse-n1")])
def test_neon_agrees_under_emulation(build_driver, expected, form, cpu):
    emulator = tool("qemu-aarch64")
    level = os.environ.get("DRIVER_OPTIMIZATION", "-Og")  # `make test-compilers` takes -O2, which is five times as slow
    driver = build_driver("aarch64-linux-gnu-g++", form, level, "-static")
    assert_agrees(results(emulator, "-cpu", cpu, driver), expected)


@pytest.mark.parametrize("form", ["avx512", "avx512_vnni", "avx512_bf16"])
def test_avx512_agrees_under_emulation(build_driver, expected, form):
    if "avx2" not in kernels.instruction_sets():
        pytest.skip("the emulation runs on AVX2")
    probe = [tool("c++"), "-E", "-x", "c++", "-include", "simde/simde-arch.h", os.devnull]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("SIMDe's headers (libsimde-dev) are not installed")
    flags = ["-O0", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", f'-DSOURCE="simd/{form}.cpp"']
    driver = build_driver("c++", form, *flags, source=HERE / "emulated_avx512.cpp")
    assert_agrees(results(driver), expected)


def test_clang_builds_the_best_form_and_it_agrees(build_driver, expected):
    level = os.environ.get("DRIVER_OPTIMIZATION", "-O0")
    assert_agrees(results(build_driver("clang++", kernels.instruction_sets()[0], level)), expected)


def test_clang_has_no_warning_for_any_file():
    includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    run(tool("clang++"), *STRICT, *includes, "-fsyntax-only", *SOURCES.rglob("*.cpp"))


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="emulates x86-64 Linux")
@pytest.mark.parametrize(("cpu", "forms"), [("Nehalem", "portable"), ("Haswell", "avx2 portable")])
def test_an_older_cpu_loads_the_extension_and_is_offered_only_what_it_can_run(cpu, forms):
    folder = Path(kernels.native.__file__).parent
    script = f"import sys; sys.path.append({str(folder)!r}); import _kernels; print(*_kernels.instruction_sets())"
    assert run(tool("qemu-x86_64"), "-cpu", cpu, sys.executable, "-I", "-c", script).strip() == forms


def test_the_sdist_has_the_sources_and_builds_a_wheel_without_a_compiler(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "hwspec", project / "hwspec", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    no_compiler = os.environ | dict.fromkeys(("CC", "CXX"), str(tmp_path / "missing"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project, env=no_compiler)

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {path.relative_to(ROOT).as_posix() for path in SOURCES.rglob("*.*")} <= shipped
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "hwspec/workers/cpu/kernels.py" in wheel.namelist()
        assert not any(name.endswith(".so") for name in wheel.namelist())
