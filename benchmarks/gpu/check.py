"""Proves the GPU back end on this machine, and writes a report to paste into a bug.

    python benchmarks/gpu/check.py [--bundle FOLDER]

It needs no network and no model. With the wheels that `make gpu-bundle` gathers, it needs only a
PyTorch image, with Triton and Numba, and installs nothing.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KERNEL_TESTS = ["tests/backends/torch/test_triton.py", "tests/backends/torch/test_state.py"]
REHEARSED_SPEED = "--device cpu --shape tiny --context 4 --long-context 8 --tokens 12 --rounds 1"
DESCRIBE = """
import importlib.metadata, sys, torch
for name in "outrider", "torch", "triton", "numpy", "llvmlite", "transformers":
    print(name, importlib.metadata.version(name))
if sys.argv[1] != "cpu":
    torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")
    card = torch.cuda.get_device_properties(0)
    print(f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 20} MiB")
    print("CUDA", torch.version.cuda)
"""
# Each process takes about 1 GB of the card.
MOST_WORKERS = 12
_LINES_OF_A_FAILURE = 60


def stages(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return each stage's arguments to Python."""
    pytest = [
        "-m",
        "pytest",
        "--quiet",
        "--tb=short",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
    ]
    pytest += ["--numprocesses=logical", f"--maxprocesses={MOST_WORKERS}", "--dist=worksteal"]
    pytest += ["-m", "torch_backend and not real_model", "-k", arguments.tests]
    marked = [
        file for file in ROOT.glob("tests/**/test_*.py") if "mark.torch_backend" in file.read_text()
    ]
    others = sorted({str(file.relative_to(ROOT)) for file in marked} - set(KERNEL_TESTS))
    speed = [str(HERE / "speed.py"), *(REHEARSED_SPEED.split() if arguments.rehearse else ())]
    return {
        "machine": ["-c", DESCRIBE, "cpu" if arguments.rehearse else "cuda"],
        "kernels": [*pytest, *KERNEL_TESTS],
        "exactness": [*pytest, *others],
        "speed": speed,
    }


def environment(arguments: argparse.Namespace, scratch: Path) -> dict[str, str]:
    if arguments.bundle:
        if not (wheels := list(arguments.bundle.glob("*.whl"))):
            sys.exit(f"error: {arguments.bundle} has no wheels; `make gpu-bundle` gathers them")
        for wheel in wheels:
            zipfile.ZipFile(wheel).extractall(scratch / "packages")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", scratch / "packages"])),
        "OUTRIDER_CACHE": str(scratch / "cache"),
        "TEST_DEVICE": "cpu" if arguments.rehearse else "cuda",
        "TRITON_INTERPRET": str(int(arguments.rehearse)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
    }


def run_stage(name: str, command: list[str], variables: dict[str, str]) -> tuple[bool, str]:
    """Return whether a stage passed, and its part of the report."""
    print(f"Checking: {name}", file=sys.stderr)
    started, lines = time.monotonic(), []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, env=variables, **pipes) as process:
        for line in process.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            lines.append(line.rstrip())
    passed = process.returncode == 0
    if not passed:
        lines = lines[-_LINES_OF_A_FAILURE:]
    elif "pytest" in command:
        lines = lines[-1:]
    verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s"
    return passed, "\n".join([f"### {name.capitalize()}: {verdict}", "```", *lines, "```", ""])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--bundle", type=Path, help="a folder of wheels, for what this Python lacks")
    add("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--skip", nargs="+", default=[], choices=["kernels", "exactness", "speed"])
    add("--tests", default="", help="run only the tests that match, as with pytest's -k")
    add("--rehearse", action="store_true", help="run without a GPU, in Triton's interpreter")
    arguments, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch, arguments.report.open("w") as report:
        variables = environment(arguments, Path(scratch))
        kind = "A rehearsal without a GPU" if arguments.rehearse else "Outrider's GPU check"
        print(
            f"{kind}, on {platform.platform()}, Python {platform.python_version()}\n", file=report
        )
        for name, command in stages(arguments).items():
            if name in arguments.skip or "machine" in failed:
                passed, text = True, f"### {name.capitalize()}: skipped\n"
            else:
                passed, text = run_stage(name, command, variables)
            failed += [] if passed else [name]
            print(text, file=report, flush=True)
    print(f"The report is in {arguments.report}.", file=sys.stderr)
    if failed:
        sys.exit(f"error: these stages failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
