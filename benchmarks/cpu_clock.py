"""The rsnas command line, with `--time` counting CPU seconds of all threads.

On a machine that does other work too, this gives each row of a comparison the same computation.
"""

import time

if __name__ == "__main__":
    time.monotonic = time.process_time
    from rsnas.cli.main import main

    main()
