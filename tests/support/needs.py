"""Skips for what a user's machine may lack. In CI a missing thing is a failure."""

import os
import shutil
from pathlib import Path

import pytest

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_root():
    need(os.geteuid() == 0, "root")


def need_program(program, package):
    need(shutil.which(program), f"{program}, from Debian's {package}")


def need_fashion_mnist():
    need(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    return FASHION_MNIST
