"""The settings of the whole process that make a command faster. The Python API leaves them to its caller."""

import atexit
import gc
import os
from contextlib import suppress

_LARGE_BLOCK = 31 << 20
_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


def tune_process() -> None:
    """Call this before torch is imported, which reads the environment only once."""
    # Importing torch makes a million objects that live to the end. Searching them for garbage, while they are
    # made and again at exit, would take a third of the run.
    gc.set_threshold(100_000, 50, 50)
    atexit.register(gc.freeze)
    # Looking for pydantic plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # PyTorch's idle threads would spin while the tracer works between two operators, and double the CPU time.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # So would those of numpy's OpenBLAS, for a tenth of a second each, as soon as numpy is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # After freeing a block this large, glibc reuses freed tensors' memory, which saves a tenth of a check's time.
    bytes(_LARGE_BLOCK)
    # A larger tensor still gets new memory, and the page faults can take longer than the operator.
    if _has_huge_pages_on_request():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _has_huge_pages_on_request() -> bool:
    """Whether Linux gives huge pages to a process that asks. PyTorch would print a warning if it were refused."""
    with suppress(OSError), open(_HUGE_PAGES) as setting:
        return "[madvise]" in setting.read()
    return False
