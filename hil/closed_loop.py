"""Simulate the plant on the host while the target controls it.

python hil/closed_loop.py MODEL [-o DIR] [--target native|emulator|esp32] [--port PORT]
"""

import sys

from mpc2c.cli.app import main

if __name__ == "__main__":
    main(["hil", *sys.argv[1:], "--only", "closed-loop"])
