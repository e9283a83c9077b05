"""What a contender or the benchmark's worker may do wrong."""

import os
import signal
import subprocess
import sys


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise MemoryError


def start_child():
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True).pid
