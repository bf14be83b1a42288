"""Compile seqkern's Cython modules. Everything else is in pyproject.toml."""

import multiprocessing
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

PACKAGE = Path("seqkern")
MSVC = sysconfig.get_platform().startswith("win")
CHECKED = os.environ.get("SEQKERN_CHECKED") == "1"
OPENMP = os.environ.get("SEQKERN_OPENMP") != "0"
GENERATED = Path("build", "cython-checked" if CHECKED else "cython")
# Every module depends on this file, because setuptools looks at dates and never at flags.
SETTINGS = Path("build", "settings.txt")

# What is built for: macOS can build for both at once, into "universal2" files.
ARCHITECTURES = os.environ.get("ARCHFLAGS") or sysconfig.get_platform()
X86 = "x86_64" in ARCHITECTURES or "universal2" in ARCHITECTURES
ARM = not MSVC and any(name in ARCHITECTURES for name in ("aarch64", "arm64", "universal2"))


def flags_for(architecture: str, *flags: str) -> list[str]:
    """In a universal build, only that architecture's half may see its flags."""
    prefix = [f"-Xarch_{architecture}"] if X86 and ARM else []
    return [word for flag in flags for word in (*prefix, flag)]


# target: (bytes in a vector, compiler flags). Only the target in use is ever imported.
TARGETS = {"baseline": (16, [])}
# Each of these targets is compiled once more for float32, with integer dot products.
VNNI_FLAGS = {}
if X86:
    AVX2 = flags_for("x86_64", "-mavx2", "-mfma")
    TARGETS["avx2"] = (32, AVX2)
    TARGETS["avx512"] = (64, AVX2 + flags_for("x86_64", "-mavx512f", "-mavx512bw", "-mavx512vl"))
    VNNI_FLAGS["avx2"] = flags_for("x86_64", "-mavxvnni")
    VNNI_FLAGS["avx512"] = flags_for("x86_64", "-mavx512vnni")
if ARM:
    VNNI_FLAGS["baseline"] = flags_for("arm64", "-march=armv8.2-a+dotprod")
if CHECKED and (only := os.environ.get("SEQKERN_TARGET")):  # a checked kernel is slow to build
    TARGETS = {only: TARGETS[only]}
    VNNI_FLAGS = {name: flags for name, flags in VNNI_FLAGS.items() if name == only}

# Without contraction, only an explicit fma() fuses, so every inlined copy of a loop rounds alike.
FLAGS = ["-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]

SANITIZERS = ["-fsanitize=address,undefined"] if CHECKED else []
# Python's own flags have -fwrapv, which would hide signed overflow from UBSan.
CHECKED_FLAGS = ["-O1", "-g1", "-fno-wrapv", "-fno-sanitize-recover=all", *SANITIZERS]

# Loops are specialised by inlining them with constant sizes, which must not be left to chance.
# Clang warns of each of Cython's helpers that is neither called nor marked `unused`.
FORCE_INLINE = "__forceinline" if MSVC else "inline __attribute__((always_inline, unused))"

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
}

OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"
# The kernels' own instructions, since an assembler may lack them though its compiler has the flag.
VNNI_PROBE = """#include "seqkern/_simd/integers.h"
void probe(ints *v) { v[0] = dot_quads(dot_pairs(v[0], v[1], v[2]), v[1], v[2]); }
"""


def record_settings() -> None:
    compiler = [os.environ.get(name) for name in ("CC", "CFLAGS", "LDFLAGS")]
    settings = f"{CHECKED=} {OPENMP=} {compiler=}\n"
    if not SETTINGS.exists() or SETTINGS.read_text("utf-8") != settings:
        SETTINGS.parent.mkdir(exist_ok=True)
        SETTINGS.write_text(settings, "utf-8")


def extension(name: str, source: Path, flags: list[str], macros: dict[str, str]) -> Extension:
    return Extension(
        name,
        [str(source)],
        include_dirs=[".", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), *macros.items()],
        extra_compile_args=[] if MSVC else FLAGS + flags + CHECKED_FLAGS * CHECKED,
        extra_link_args=list(SANITIZERS),
        depends=[str(header) for header in PACKAGE.rglob("*.h")],
    )


def kernel_extension(target: str, bits: int, vnni: bool = False) -> Extension:
    """The one kernel source, compiled for one instruction set and one float type."""
    name = f"{target}{'_vnni' * vnni}_float{bits}"
    source = GENERATED / f"{name}.pyx"
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text('include "seqkern/_simd/kernels.pxi"\n')
    vector_bytes, flags = TARGETS[target]
    flags = flags + VNNI_FLAGS[target] if vnni else flags
    macros = {
        "VECTOR_BYTES": str(vector_bytes),
        "REAL_BITS": str(bits),
        "CYTHON_INLINE": FORCE_INLINE,
    }
    return extension(f"seqkern._simd.{name}", source, ["-O3", *flags], macros)


def module_extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    if "_engine" in source.parts:
        return extension(name, source, ["-O3"], {"CYTHON_INLINE": FORCE_INLINE})
    return extension(name, source, ["-O2"], {})


def extensions() -> list[Extension]:
    kernels = [kernel_extension(target, bits) for target in TARGETS for bits in (32, 64)]
    kernels += [kernel_extension(target, 32, vnni=True) for target in VNNI_FLAGS]
    return [*kernels, *map(module_extension, sorted(PACKAGE.rglob("*.pyx")))]


class BuildWhatCompiles(build_ext):
    """Uses OpenMP (unless SEQKERN_OPENMP=0) and VNNI only if the compiler has them."""

    def build_extensions(self) -> None:
        record_settings()
        for module in self.extensions:
            module.depends = [*module.depends, str(SETTINGS)]
        self.parallel = self.parallel or os.cpu_count()
        if MSVC:
            compile_flags, link_flags = ["/openmp"], []
        elif sys.platform == "darwin":
            compile_flags, link_flags = ["-Xpreprocessor", "-fopenmp"], ["-lomp"]
        else:
            compile_flags, link_flags = ["-fopenmp"], ["-fopenmp"]
        if OPENMP and self.builds(OPENMP_PROBE, compile_flags, link_flags):
            threads = next(e for e in self.extensions if e.name == "seqkern._base.parallel")
            threads.extra_compile_args += compile_flags
            threads.extra_link_args += link_flags
        else:
            self.warn("building without OpenMP: seqkern will run on one thread")
        for module in [e for e in self.extensions if "_vnni_" in e.name]:
            macros = [f"-D{name}={value}" for name, value in module.define_macros]
            if not self.builds(VNNI_PROBE, ["-I.", *macros, *module.extra_compile_args], []):
                self.warn(f"building without {module.name}: int16 and int8 may be slower")
                self.extensions.remove(module)
        super().build_extensions()

    def builds(self, code: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(code)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(
                    objects, str(Path(folder, "probe.so")), extra_postargs=link_flags
                )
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
