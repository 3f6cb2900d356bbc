"""Measures the host memory that this process has used, and can still use."""

import sys
from pathlib import Path

import psutil

CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available() -> int:
    """Returns the bytes that this process can still allocate, within any container limit."""
    free = psutil.virtual_memory().available
    # In a container psutil reports the host's memory, not the container's limit.
    for file in map(Path, CGROUP_LIMIT_FILES):
        if file.is_file() and (limit := file.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return max(free, 0)


def process_peak() -> int:
    """Returns this process's peak resident memory, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # Not ru_maxrss: on Linux that starts at the peak of the process that launched this one.
        status = Path("/proc/self/status").read_text()
        if "VmHWM:" in status:
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
