from contextvars import ContextVar

from seqkern.onnx._kernels import Kernel

DOMAIN: str
POOL_THREADS: ContextVar[int]

def publish(kernel: Kernel) -> int: ...
