"""One choice of BLAS kernels for as many kinds of CPU as can run it."""


def common_kernels() -> dict[str, str]:
    """OpenBLAS has kernels for each kind of CPU, which sum in different orders. All with AVX2 run these."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            flags = next((line.split() for line in lines if line.startswith("flags")), [])
    except OSError:
        return {}
    return {"OPENBLAS_CORETYPE": "Haswell"} if {"avx2", "fma"} <= set(flags) else {}
