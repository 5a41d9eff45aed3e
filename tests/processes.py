"""Runs build tools and other programs."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, status=0, cwd=None, **variables):
    """Runs a command with these further environment variables, and requires its exit status."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def cmake_build(source, folder, *settings):
    run("cmake", "-S", source, "-B", folder, *settings)
    run("cmake", "--build", folder)
