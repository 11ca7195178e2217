"""The rsnas command line, with `--time` counting the CPU seconds of all threads.

On a machine that does other work too, this gives each row of a comparison the same computation.
"""

import time

from rsnas.cli.main import main


def use_cpu_clock() -> None:
    """Make the budgets of this process count CPU time."""
    time.monotonic = time.process_time


if __name__ == "__main__":
    use_cpu_clock()
    main()
