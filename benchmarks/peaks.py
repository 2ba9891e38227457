"""Peak memory under a cap: of this process, of a GPU or of the test server. It reads Linux's own accounts."""

import ctypes
import gc
import re
import resource
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def status(field):
    """A size in /proc/self/status, in bytes."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident_peak():
    """The most bytes that have been resident since the last call."""
    peak = status("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


class ProcessMemory:
    """`peak(work)` is how far memory rises while it runs. Allocations fail `cap` bytes above where it began."""

    def __init__(self, cap):
        self.cap = int(cap)

    def peak(self, work):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would hide this one's
        resident_peak()
        before = status("VmRSS")
        usual = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + self.cap, usual[1]))
        try:
            work()
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, usual)
        return resident_peak() - before


class DeviceMemory:
    """The same for the current CUDA device."""

    def __init__(self, cap):
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min((torch.cuda.memory_reserved() + cap) / total, 1.0))

    def peak(self, work):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() - before


class ServerMemory:
    """Over every other process in the test server's own namespace, sampled ten times a second.

    Files are left out, since the server maps its weights and reads them in as they are used.
    """

    def __init__(self):
        self.idle = self.in_use()

    def in_use(self):
        size = 0
        for process in psutil.process_iter():
            with suppress(psutil.Error):  # it has just ended
                if process.pid != psutil.Process().pid:
                    memory = process.memory_info()
                    size += memory.rss - memory.shared
        return size

    def peak(self, work):
        seen = [self.idle]
        done = threading.Event()

        def watch():
            while not done.wait(0.1):
                seen.append(self.in_use())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            work()
        finally:
            done.set()
            watcher.join()
        return max(seen) - self.idle
