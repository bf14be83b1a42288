"""Compile seqkern's Cython modules. Everything else is in pyproject.toml."""

import multiprocessing
import os
import re
import shutil
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

PACKAGE = Path("seqkern")
PLATFORM = sysconfig.get_platform()
CHECKED = os.environ.get("SEQKERN_CHECKED") == "1"
# Elsewhere a second OpenMP runtime crashes beside PyTorch's, so seqkern has its own threads.
OPENMP = os.environ.get("SEQKERN_OPENMP") != "0" and not PLATFORM.startswith(("win", "macosx"))
GENERATED = Path("build", "cython-checked" if CHECKED else "cython")
# Every module depends on this file, because setuptools looks at dates and never at flags.
SETTINGS = Path("build", "settings.txt")

# What is built for: macOS can build for both at once, into "universal2" files.
ARCHITECTURES = os.environ.get("ARCHFLAGS") or PLATFORM
X86 = any(name in ARCHITECTURES for name in ("x86_64", "amd64", "universal2"))
ARM = any(name in ARCHITECTURES for name in ("aarch64", "arm64", "universal2"))


def x86_flags(*flags: str) -> list[str]:
    """In a universal build, only the x86 half may see these."""
    prefix = ["-Xarch_x86_64"] if X86 and ARM else []
    return [word for flag in flags for word in (*prefix, flag)]


# target: (bytes in a vector, compiler flags). Only the target in use is ever imported.
TARGETS = {"baseline": (16, [])}
# Each of these targets is compiled once more for float32, with integer dot products.
VNNI_FLAGS = {}
if X86:
    AVX2 = x86_flags("-mavx2", "-mfma")
    TARGETS["avx2"] = (32, AVX2)
    TARGETS["avx512"] = (64, AVX2 + x86_flags("-mavx512f", "-mavx512bw", "-mavx512vl"))
    VNNI_FLAGS["avx2"] = x86_flags("-mavxvnni")
    VNNI_FLAGS["avx512"] = x86_flags("-mavx512vnni")
if ARM:
    is_apple = PLATFORM.startswith("macosx")  # whose compilers take the dot product for granted
    VNNI_FLAGS["baseline"] = [] if is_apple else ["-march=armv8.2-a+dotprod"]
if CHECKED and (only := os.environ.get("SEQKERN_TARGET")):  # a checked kernel is slow to build
    TARGETS = {only: TARGETS[only]}
    VNNI_FLAGS = {name: flags for name, flags in VNNI_FLAGS.items() if name == only}

# Without contraction, only an explicit fma() fuses, so every inlined copy of a loop rounds alike.
FLAGS = ["-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
# Clang would leave a tile's loops rolled, and so its sums in memory.
CLANG_KERNEL_FLAGS = ["-mllvm", "-unroll-threshold=2000"]

SANITIZERS = ["-fsanitize=address,undefined"] if CHECKED else []
# Python's own flags have -fwrapv, which would hide signed overflow from UBSan.
CHECKED_FLAGS = ["-g1", "-fno-wrapv", "-fno-sanitize-recover=all", *SANITIZERS]
# Sanitized code is slow to optimise, and only the arithmetic repays it.
ARITHMETIC_LEVEL, OTHER_LEVEL = ("-O1", "-O0") if CHECKED else ("-O3", "-O2")

# Loops are specialised by inlining them with constant sizes, which must not be left to chance.
# Clang warns of each of Cython's helpers that is neither called nor marked `unused`.
FORCE_INLINE = "inline __attribute__((always_inline, unused))"

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
}

OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"
CLANG_PROBE = "#ifndef __clang__\n#error This is not Clang, which is fine.\n#endif\n"
# The kernels' own instructions, since an assembler may lack them though its compiler has the flag.
VNNI_PROBE = """#include "seqkern/_simd/integers.h"
void probe(ints *v) { v[0] = dot_quads(dot_pairs(v[0], v + 1, v[2]), v + 1, v[2]); }
"""


def record_settings() -> None:
    compiler = [os.environ.get(name) for name in ("CC", "CFLAGS", "LDFLAGS")]
    settings = f"{CHECKED=} {OPENMP=} {compiler=} {FLAGS=} {CLANG_KERNEL_FLAGS=}\n"
    if not SETTINGS.exists() or SETTINGS.read_text("utf-8") != settings:
        SETTINGS.parent.mkdir(exist_ok=True)
        SETTINGS.write_text(settings, "utf-8")


def extension(name: str, source: Path, flags: list[str], macros: dict[str, str]) -> Extension:
    return Extension(
        name,
        [str(source)],
        include_dirs=[".", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), *macros.items()],
        extra_compile_args=FLAGS + flags + CHECKED_FLAGS * CHECKED,
        extra_link_args=list(SANITIZERS),
        depends=[str(header) for header in PACKAGE.rglob("*.h")],
    )


def kernel_extension(target: str, bits: int, vnni: bool = False) -> Extension:
    """The one kernel source, compiled for one instruction set and one float type."""
    name = f"{target}{'_vnni' * vnni}_float{bits}"
    source = GENERATED / f"{name}.pyx"
    # Cython misses some of the files that the kernels cimport, so a new date tells it of a change.
    newest = max(part.stat().st_mtime for part in PACKAGE.rglob("*.pxd"))
    if not source.exists() or source.stat().st_mtime < newest:
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text('include "seqkern/_simd/kernels.pxi"\n')
    vector_bytes, flags = TARGETS[target]
    flags = flags + VNNI_FLAGS[target] if vnni else flags
    macros = {
        "VECTOR_BYTES": str(vector_bytes),
        "REAL_BITS": str(bits),
        "CYTHON_INLINE": FORCE_INLINE,
    }
    return extension(f"seqkern._simd.{name}", source, [ARITHMETIC_LEVEL, *flags], macros)


def module_extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    if "_engine" in source.parts:
        return extension(name, source, [ARITHMETIC_LEVEL], {"CYTHON_INLINE": FORCE_INLINE})
    return extension(name, source, [OTHER_LEVEL], {})


def extensions() -> list[Extension]:
    kernels = [kernel_extension(target, bits) for target in TARGETS for bits in (32, 64)]
    kernels += [kernel_extension(target, 32, vnni=True) for target in VNNI_FLAGS]
    return [*kernels, *map(module_extension, sorted(PACKAGE.rglob("*.pyx")))]


def find_clang_cl(cl: str) -> str | None:
    """Look on the PATH, in the Visual Studio that has `cl`, and where LLVM's installer puts it."""
    host = "ARM64" if ARM else "x64"
    folders = [parent / "Llvm" / host / "bin" for parent in Path(cl).parents]
    folders.append(Path(os.environ.get("PROGRAMFILES", ""), "LLVM", "bin"))
    places = [os.environ.get("PATH", ""), *map(str, folders)]
    return shutil.which("clang-cl", path=os.pathsep.join(places))


class BuildWhatCompiles(build_ext):
    """Fits the modules to the compiler's flags, OpenMP and instructions."""

    def build_extensions(self) -> None:
        record_settings()
        self.parallel = self.parallel or os.cpu_count()
        for module in self.extensions:
            module.depends = [*module.depends, str(SETTINGS)]
        if self.compiler.compiler_type == "msvc":
            self.compiler.initialize()
            if not (clang_cl := find_clang_cl(self.compiler.cc)):
                return self.build_without_vectors()
            self.compiler.cc = clang_cl
        if self.compiles(CLANG_PROBE, []):
            for module in [e for e in self.extensions if "._simd." in e.name]:
                module.extra_compile_args += CLANG_KERNEL_FLAGS
        if self.compiler.compiler_type == "msvc":
            for module in self.extensions:
                module.extra_compile_args = [f"/clang:{f}" for f in module.extra_compile_args]
        if OPENMP and self.compiles(OPENMP_PROBE, ["-fopenmp"], link=True):
            threads = next(e for e in self.extensions if e.name == "seqkern._base.parallel")
            threads.extra_compile_args += ["-fopenmp"]
            threads.extra_link_args += ["-fopenmp"]
        for module in [e for e in self.extensions if "_vnni_" in e.name]:
            macros = [f"-D{name}={value}" for name, value in module.define_macros]
            if not self.compiles(VNNI_PROBE, ["-I.", *macros, *module.extra_compile_args]):
                self.warn(f"building without {module.name}: int16 and int8 may be slower")
                self.extensions.remove(module)
        super().build_extensions()

    def build_without_vectors(self) -> None:
        self.warn(
            "MSVC has no vector types, so seqkern will be several times slower, and its ONNX "
            "session will replace nothing. Add Visual Studio's 'C++ Clang Compiler for Windows'"
        )
        self.extensions[:] = [e for e in self.extensions if not re.search("avx|vnni", e.name)]
        for module in self.extensions:
            module.extra_compile_args = []
            module.define_macros = [
                (name, "__forceinline" if value == FORCE_INLINE else value)
                for name, value in module.define_macros
            ]
        super().build_extensions()

    def compiles(self, code: str, flags: list[str], link: bool = False) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(code)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=flags)
                if link:
                    library = str(Path(folder, "probe.so"))
                    self.compiler.link_shared_object(objects, library, extra_postargs=flags)
            except (CompileError, LinkError):
                return False
        return True


setup(
    ext_modules=cythonize(
        extensions(),
        build_dir=str(GENERATED),
        include_path=["."],
        compiler_directives=DIRECTIVES,
        # Where processes are spawned, not forked, each would run this file again.
        nthreads=os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0,
    ),
    cmdclass={"build_ext": BuildWhatCompiles},
)
