"""Builds an sdist, and from it this platform's wheel, into dist/. Run it with `./dev_me.py wheel`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"


def run_module(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def main() -> None:
    # Otherwise the wheel would require the macOS that built it.
    os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", "11.0")
    for stale in DIST.glob("ortkiln-*"):
        stale.unlink()
    DIST.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run_module("build", "--quiet", "--no-isolation", "--outdir", folder, ROOT)
        for built in Path(folder).iterdir():
            if built.suffix == ".whl" and sys.platform == "linux":
                # It picks the oldest tag that fits. NVIDIA's driver is the user's own.
                run_module("auditwheel", "repair", "--exclude", "libcuda.so.1", "--wheel-dir", DIST, built)
            else:
                shutil.move(built, DIST)
    run_module("twine", "check", "--strict", *DIST.glob("ortkiln-*"))


if __name__ == "__main__":
    main()
