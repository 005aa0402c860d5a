"""Build the emulator's firmware from arbitrary sources, and measure an object file's size."""

import subprocess

from mpc2c.files import write_atomically
from mpc2c.target.build import compile_project


def build_emulator_program(directory, files):
    for path, text in files.items():
        write_atomically(directory / path, text)
    return compile_project(directory, "emulator").program


def measure_footprint(program, object_name):
    """Return the bytes of flash and of .bss that `{object_name}.o` contributes to `program`."""
    object_path = next(program.parent.rglob(f"{object_name}.o"))
    names = {name for *_, name in _list_symbols(object_path)}
    linked = [(kind, int(size)) for _, size, kind, name in _list_symbols(program) if name in names]
    bss_bytes = sum(size for kind, size in linked if kind in "bB")
    return sum(size for _, size in linked) - bss_bytes, bss_bytes


def _list_symbols(path):
    output = subprocess.check_output(["xtensa-lx106-elf-nm", "-S", "-td", path], text=True)
    return [fields for fields in map(str.split, output.splitlines()) if len(fields) == 4]
