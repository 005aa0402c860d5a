"""`python -m mpc2c`, the same as `mpc2c`."""

from mpc2c.cli.app import main

if __name__ == "__main__":
    main()
