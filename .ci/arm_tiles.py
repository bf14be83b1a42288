"""Predicts with llvm-mca how near the peak an Arm wheel's matrix tiles run, and fails under 95%."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator

CPUS = "neoverse-n1", "neoverse-v1", "neoverse-v2"
MULTIPLY_ADDS = {"float32": "fmla", "int8": "sdot"}
TILE_SUMS, LEAST_SHARE = 20, 0.95


def output_of(*command: str, given: str = "") -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def disassemble(wheel: str) -> str:
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        (name,) = (each for each in archive.namelist() if "baseline_vnni_float32" in each)
        options = "-d", "--no-show-raw-insn", "--mattr=+dotprod"
        return output_of("llvm-objdump-19", *options, archive.extract(name, folder))


def inner_loops(listing: str) -> Iterator[list[str]]:
    """Yield the instructions of each loop that has no other branch."""
    block: list[tuple[int, str]] = []
    for address, text in re.findall(r"^ *([0-9a-f]+): +\t(.*?)(?: *(?://|;).*)?$", listing, re.M):
        block.append((int(address, 16), text))
        if branch := re.match(r"(b|b\.\w+|cbn?z|tbn?z)\t(.*?)0x([0-9a-f]+) <", text):
            if block[0][0] <= (target := int(branch[3], 16)) <= block[-1][0]:
                body = [each for place, each in block[:-1] if place >= target]
                yield [*body, f"{branch[1]} {branch[2]}."]
            block = []


def cycles(loop: list[str], cpu: str) -> int:
    options = "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=1000"
    report = output_of("llvm-mca-19", *options, given="\n".join(loop))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def main(wheel: str) -> None:
    loops, faults = list(inner_loops(disassemble(wheel))), []
    for precision, name in MULTIPLY_ADDS.items():
        pairs = [(loop, [each for each in loop if each.startswith(name)]) for loop in loops]
        # A tile takes its inputs by element, which tells it from the other loops of that size.
        tiles = [(loop, sums) for loop, sums in pairs if sum("[" in s for s in sums) == TILE_SUMS]
        if not tiles:
            sys.exit(f"{precision}: no loop has a whole tile of {name} by element")
        if any(re.match(r"st\w+\t[qdsv{]|.*\[sp", each) for loop, _ in tiles for each in loop):
            faults.append(f"{precision}: a tile uses the stack")
        for cpu in CPUS:
            share = min(cycles(sums, cpu) / cycles(loop, cpu) for loop, sums in tiles)
            print(f"{precision} on {cpu}: a predicted {share:.0%} of the peak")
            faults += [f"{precision} on {cpu}: under {LEAST_SHARE:.0%}"] * (share < LEAST_SHARE)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1])
