"""Time 1,000 evaluations of the controller with the target's own counter.

python hil/timing.py MODEL [-o DIR] [--target native|emulator|esp32] [--port PORT]
"""

import sys

from mpc2c.cli.app import main

if __name__ == "__main__":
    main(["hil", *sys.argv[1:], "--only", "timing"])
