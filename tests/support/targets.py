"""Build firmware around a controller and run it."""

import subprocess
from contextlib import contextmanager

from mpc2c.codegen.library import export
from mpc2c.files import write_atomically
from mpc2c.link.channel import open_port
from mpc2c.native import find_compiler
from mpc2c.target.build import compile_project
from mpc2c.target.connect import connect, get_launch_command, run_on_pty
from mpc2c.target.project import generate_project


def write_project(
    directory, quantized_network, name="policy", mpc=None, rig=None, edits=(), controller=None
):
    """Each edit is a (path, old, new) replacement, to inject a fault."""
    files = generate_project(
        export(quantized_network, name, controller),
        quantized_network,
        name=name,
        mpc=mpc,
        rig=rig,
        controller=controller,
    )
    for path, old, new in edits:
        assert files[path].count(old) == 1, f"{old!r} must occur once in {path}"
        files[path] = files[path].replace(old, new)
    for path, text in files.items():
        write_atomically(directory / path, text)
    return directory


@contextmanager
def run_firmware(directory, quantized_network, target, *, sanitize=False, **project):
    compile_project(
        write_project(directory, quantized_network, **project), target, sanitize=sanitize
    )
    with connect(target, directory, quantized_network) as session:
        yield session


def list_c_sources(directory, port):
    ports = directory / "firmware" / "ports"
    sources = sorted((directory / "firmware").rglob("*.c"))
    return [path for path in sources if ports not in path.parents or ports / port in path.parents]


def compile_native(directory, *flags):
    """Compile the native program without PlatformIO or optimization, which is faster."""
    command = [
        *find_compiler(),
        *flags,
        f"-I{directory}/firmware",
        *list_c_sources(directory, "native"),
        "-lm",
    ]
    subprocess.run([*command, "-o", directory / "program"], check=True)
    return directory / "program"


@contextmanager
def open_target_port(target, program):
    with run_on_pty(get_launch_command(target, program)) as port, open_port(port) as serial_port:
        yield serial_port
