"""What it costs to install and start seqkern, PyTorch and ONNX Runtime."""

import importlib.metadata
import io
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import torch

import seqkern as sk

from ..timing import Table
from ..workloads import gru_weights

INPUTS, HIDDEN, STEPS = 64, 128, 20
ROUNDS = 5
# Each loads a saved GRU and runs it over one sequence.
PREAMBLE = f"import numpy as np\nx = np.ones(({STEPS}, 1, {INPUTS}), np.float32)\n"
PROGRAMS = {
    "seqkern": "import seqkern as sk\nsk.convert.from_torch(np.load('gru.npz'))(x[:, 0])",
    "torch": f"import torch\ngru = torch.nn.GRU({INPUTS}, {HIDDEN})\n"
    "gru.load_state_dict(torch.load('gru.pt'))\nwith torch.no_grad(): gru(torch.from_numpy(x))",
    "onnxruntime": "import onnxruntime\n"
    "onnxruntime.InferenceSession('gru.onnx').run(None, {'x': x})",
}


def save_models(folder: Path) -> None:
    gru = torch.nn.GRU(INPUTS, HIDDEN).eval()
    state = dict(zip(gru.state_dict(), gru_weights(INPUTS, HIDDEN), strict=True))
    gru.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    np.savez(folder / "gru.npz", **state)
    torch.save(gru.state_dict(), folder / "gru.pt")
    example = (torch.ones(STEPS, 1, INPUTS),)
    torch.onnx.export(gru, example, folder / "gru.onnx", input_names=["x"], dynamo=False)


def run(program: str, folder: Path) -> float:
    # An installed package has its bytecode, so let the first round write it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    start = time.perf_counter()
    subprocess.check_call([sys.executable, "-c", program], cwd=folder, env=environment)
    return time.perf_counter() - start


def package_files(name: str) -> list[Path]:
    if name == "seqkern":  # an editable install does not list its files
        kinds = ".py", ".pyi", ".so", ".pyd", ".typed"
        return [file for file in Path(sk.__file__).parent.rglob("*") if file.suffix in kinds]
    listed = importlib.metadata.files(name) or []
    return [Path(file.locate()) for file in listed if file.suffix != ".pyc"]


def sizes(name: str) -> dict[str, str]:
    """A wheel is its package's files, zipped. Dependencies are not counted."""
    files, wheel = package_files(name), io.BytesIO()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, file in enumerate(files):
            archive.writestr(str(number), file.read_bytes())
    installed = sum(file.stat().st_size for file in files)
    return {"zipped": f"{wheel.tell() / 1e6:.3g} MB", "installed": f"{installed / 1e6:.3g} MB"}


def startup(threads: int) -> Table:
    table = Table("From a new process to a first result, with files in the disk cache")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_models(folder)
        rounds = [
            [run(PREAMBLE + program, folder) for program in PROGRAMS.values()]
            for _ in range(ROUNDS)
        ]
        imported = min(run("import onnxruntime", folder) for _ in range(ROUNDS))
    for package, seconds in zip(PROGRAMS, np.min(rounds, axis=0), strict=True):
        table.rows.append(
            {"package": package, "first result": f"{seconds:.3f} s", **sizes(package)}
        )
    table.note = f"A process that only imports onnxruntime takes {imported:.3f} s."
    return table
