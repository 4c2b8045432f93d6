"""What the benchmarks share: the machine's name, child processes and Markdown tables."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

# A process starts with its parent's peak memory on record, so it needs a small parent.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print("", time.perf_counter() - start, peak, file=sys.stderr)
sys.exit(status)
"""


class ProcessResult(NamedTuple):
    output: str
    seconds: float
    peak_gigabytes: float


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    flags = {flag for line in lines if line.startswith("flags") for flag in line.split()}
    units = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if flag in flags]
    libraries = [f"{name} {metadata.version(name)}" for name in ("tensorflow", "ai-edge-litert")]
    processor = names[0] if names else platform.processor()
    return f"{os.cpu_count()} cores of {processor} ({', '.join(units)}), {', '.join(libraries)}"


def run_python(
    *arguments: object, interpreter: str = sys.executable, status: int = 0
) -> ProcessResult:
    """Run to the end. Its progress is shown only if it exits with another `status`."""
    command = [interpreter, *map(str, arguments)]
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *command], capture_output=True, text=True
    )
    messages, seconds, peak = done.stderr.rsplit(" ", 2)
    if done.returncode != status:
        sys.exit(f"{' '.join(command)} failed:\n{messages}")
    return ProcessResult(
        done.stdout, float(seconds), float(peak) / (1e9 if sys.platform == "darwin" else 1e6)
    )


def run_cigt(*arguments: object) -> ProcessResult:
    return run_python("-m", "cigt_tf", *arguments)


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
