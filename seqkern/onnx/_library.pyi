from seqkern.onnx._kernels import Kernel

DOMAIN: str

def publish(kernel: Kernel) -> int: ...
