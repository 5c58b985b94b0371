"""The command for accelerators covers PyTorch."""

import pathlib
import subprocess
import sys


def test_the_accelerator_command_checks_and_times_modules_and_tensors():
    command = [sys.executable, "-m", "benchmarks", "accelerator", "--device=cpu", "--peers="]
    done = subprocess.run(
        command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.count("| passed |") >= 15
    assert done.stdout.count("| fedstate_torch | cpu |") == 4
