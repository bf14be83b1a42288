"""What setup.py decides for each platform and tool chain. It compiles only its probes here."""

import runpy
import shutil
import sys
import sysconfig
from unittest import mock

import pytest

from support import TESTS

setuptools, cython_build = map(pytest.importorskip, ["setuptools", "Cython.Build"])
ROOT = TESTS.parent
pytestmark = [
    pytest.mark.skipif(not (ROOT / "setup.py").exists(), reason="needs the source tree"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs symbolic links and a GNU compiler"),
]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    (tmp_path / "seqkern").symlink_to(ROOT / "seqkern")
    monkeypatch.chdir(tmp_path)
    for name in ("ARCHFLAGS", "SEQKERN_CHECKED", "CC", "CFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cython_build, "cythonize", lambda modules, **_: modules)

    def run():
        monkeypatch.setattr(setuptools, "setup", (arguments := {}).update)
        runpy.run_path(str(ROOT / "setup.py"))
        return arguments

    return run


def kernel_flags(modules):
    names = {module.name.removeprefix("seqkern._simd."): module for module in modules}
    return {
        name.removesuffix("_float32"): " ".join(module.extra_compile_args)
        for name, module in names.items()
        if name.endswith("_float32")
    }


X86, ARM = {"avx2", "avx2_vnni", "avx512", "avx512_vnni"}, {"baseline_vnni"}


@pytest.mark.parametrize(
    ("platform", "archflags", "targets"),
    [
        ("linux-x86_64", "", X86),
        ("linux-aarch64", "", ARM),
        ("win-amd64", "", X86),
        ("win-arm64", "", ARM),
        ("macosx-11.0-universal2", "", X86 | ARM),
        ("macosx-11.0-universal2", "-arch arm64", ARM),
        ("macosx-11.0-universal2", "-arch x86_64", X86),
        ("macosx-11.0-arm64", "-arch arm64 -arch x86_64", X86 | ARM),
    ],
)
def test_each_platform_gets_its_targets(configure, monkeypatch, platform, archflags, targets):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
    monkeypatch.setenv("ARCHFLAGS", archflags)
    flags = kernel_flags(configure()["ext_modules"])
    assert flags.keys() == targets | {"baseline"}
    for own in flags.values():
        assert own.count("-Xarch_x86_64 -m") == (targets == X86 | ARM) * own.count(" -m")


def built_by_visual_studio(configure, monkeypatch, tmp_path):
    """Run build_ext with a stand-in for MSVC, for which every probe compiles."""
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(setuptools.command.build_ext.build_ext, "build_extension", lambda *_: None)
    command = setuptools.Distribution(configure()).get_command_obj("build_ext")
    command.ensure_finalized()
    cl = tmp_path / "VC/Tools/MSVC/14.44/bin/Hostx64/x64/cl.exe"
    command.compiler = mock.Mock(compiler_type="msvc", cc=str(cl))
    command.warn = mock.Mock()
    command.build_extensions()
    return command


def test_visual_studios_clang_builds_every_target(configure, monkeypatch, tmp_path):
    (clang := tmp_path / "VC/Tools/Llvm/x64/bin/clang-cl").parent.mkdir(parents=True)
    clang.touch(0o755)
    command = built_by_visual_studio(configure, monkeypatch, tmp_path)
    assert command.compiler.cc == str(clang) and not command.warn.called
    flags = kernel_flags(command.extensions)
    assert flags.keys() == X86 | {"baseline"} and "/clang:-mavx512f" in flags["avx512"]
    every_flag = {flag for module in command.extensions for flag in module.extra_compile_args}
    assert all(flag.startswith("/clang:") and "openmp" not in flag for flag in every_flag)


def test_msvc_alone_says_what_is_lost(configure, monkeypatch, tmp_path):
    command = built_by_visual_studio(configure, monkeypatch, tmp_path)
    assert kernel_flags(command.extensions) == {"baseline": ""}
    assert "C++ Clang Compiler for Windows" in command.warn.call_args.args[0]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC, which calls an assembler")
def test_vnni_is_left_out_if_the_assembler_lacks_it(configure, monkeypatch, tmp_path):
    (tmp_path / "as").write_text(
        '#!/bin/sh\nfor last; do :; done\ngrep -qE "vpdp|sdot" "$last" && exit 1\n'
        f'exec {shutil.which("as")} "$@"\n'
    )
    (tmp_path / "as").chmod(0o755)
    monkeypatch.setenv("CC", f"gcc -B{tmp_path}")
    monkeypatch.setattr(setuptools.command.build_ext.build_ext, "build_extension", lambda *_: None)
    distribution = setuptools.Distribution(configure())
    before = kernel_flags(distribution.ext_modules).keys()
    distribution.run_command("build_ext")
    after = kernel_flags(distribution.get_command_obj("build_ext").extensions).keys()
    assert after == {name for name in before if "vnni" not in name}
