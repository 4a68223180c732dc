from glob import glob

from setuptools import Extension, setup

core = Extension(
    "mpicoll.native._core",
    sources=sorted(glob("mpicoll/native/*.c")),
    depends=sorted(glob("mpicoll/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
    # No fused multiply-adds: every CPU and every vector width must give the same bits.
    extra_compile_args=[
        "-std=c11",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
    ],
    libraries=["m", "rt"],
    py_limited_api=True,
)

setup(ext_modules=[core])
