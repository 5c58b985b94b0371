"""Installs fedstate and TensorFlow Federated 0.87 into this Python environment.

    python scripts/install_tff.py [EXTRA ...]

TFF pins a jaxlib that PyPI no longer has. pip cannot override a pin, so this uses uv.
"""

import pathlib
import subprocess
import sys

HERE = pathlib.Path(__file__).resolve().parent


def main(extras: list[str]) -> None:
    if sys.version_info >= (3, 12) or sys.platform != "linux":
        sys.exit("TensorFlow Federated 0.87 needs Linux and Python 3.11.")
    project = f".[{','.join(['tff', *extras])}]"
    override = ["--override", "scripts/tff-overrides.txt", "--reinstall-package", "fedstate"]
    for command in (["pip", "install", "uv"], ["uv", "pip", "install", *override, project]):
        subprocess.run([sys.executable, "-m", *command], cwd=HERE.parent, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
