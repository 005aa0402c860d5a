"""Compare a target's outputs for 10,000 vectors with the integer evaluator's, bit for bit.

python hil/verify.py MODEL [-o DIR] [--target native|emulator|esp32] [--port PORT]
"""

import sys

from mpc2c.cli.app import main

if __name__ == "__main__":
    main(["hil", *sys.argv[1:], "--only", "verify"])
