"""This process's clock, memory, temporary files and kernels, as a core's `Resources`."""

import mmap
import tempfile
from collections.abc import Collection
from contextlib import AbstractContextManager
from io import BufferedRandom

from . import kernel_loader
from .blas import one_blas_thread
from .loan import SetAside
from .net import buffers
from .overflow import Overflow
from .stopwatch import Stopwatch


class ProcessResources:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def allocate(self, size: int) -> memoryview:
        return buffers.allocate(size)

    def allocate_pages(self, size: int) -> memoryview:
        return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))

    def temporary_file(self) -> BufferedRandom:
        return tempfile.TemporaryFile()

    def overflow(self) -> SetAside:
        return Overflow()

    def one_blas_thread(self) -> AbstractContextManager[None]:
        return one_blas_thread()

    def load_kernels(self, elements: int, itemsizes: Collection[int]) -> None:
        kernel_loader.prepare(elements, itemsizes)
