"""Run the command in the arguments, and print its duration in seconds and the peak MB of its largest process.

This is a separate process because a child inherits the peak RSS of its parent, and the benchmark's is large.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start_time = time.perf_counter()
    exit_code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(time.perf_counter() - start_time, peak_bytes / 1e6)
    sys.exit(exit_code)
