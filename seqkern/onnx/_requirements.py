"""Refuses, on import, to go on without onnx, onnx-ir and a recent enough ONNX Runtime."""

try:
    import onnx  # noqa: F401
    import onnx_ir  # noqa: F401
    import onnxruntime
except ModuleNotFoundError as error:
    error.add_note('seqkern.onnx needs: pip install "seqkern[onnx]" onnxruntime')
    raise

# The first that works with NumPy 2, and the version of the C API that the operators ask for.
OLDEST = (1, 19)

if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(
        f"seqkern.onnx needs ONNX Runtime {OLDEST[0]}.{OLDEST[1]} or later, not "
        f"{onnxruntime.__version__}: pip install --upgrade onnxruntime"
    )
