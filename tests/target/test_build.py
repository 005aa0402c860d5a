"""Real `pio run` builds, the handshake, and the lifetime of the target's process."""

import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from mpc2c.errors import InputError, MissingToolError
from mpc2c.hil.verify import verify
from mpc2c.integer.quantize import quantize
from mpc2c.link.channel import LinkError
from mpc2c.link.session import WrongFirmwareError
from mpc2c.target.build import compile_project, get_image_path, upload_firmware
from mpc2c.target.connect import connect, get_launch_command, run_on_pty
from mpc2c.target.tools import is_emulator_available
from support.float_networks import create_linear_gain, create_random_network
from support.rigs import build_stage_rig, compile_stage, get_stage
from support.targets import run_firmware, write_project


@pytest.mark.parametrize("target", ["native", "emulator"])
def test_wide_network_with_special_characters_in_names_and_path(tmp_path, target):
    network = create_random_network((150, 4, 140))
    special_input = replace(network.inputs[0], name='θ */ "??/\\\n', unit="%s")
    quantized_network = quantize(replace(network, inputs=(special_input, *network.inputs[1:])))
    with run_firmware(
        tmp_path / "my run (é); 'x'", quantized_network, target, name="controller"
    ) as session:
        assert session.description.inputs[0].name == special_input.name
        assert verify(session, quantized_network, 40).passed


def test_directory_with_dollar_sign_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"no \$ in it"):
        compile_project(tmp_path / "a $b", "native")
    assert not any(tmp_path.iterdir())


def test_compiler_warning_fails_build(tmp_path):
    edit = (
        "firmware/core/server.c",
        "static bool has_session;",
        "static bool has_session, unused;",
    )
    with pytest.raises(MissingToolError, match="unused"):
        compile_project(
            write_project(tmp_path, get_stage().quantized_network, edits=[edit]), "native"
        )


def test_wrong_controller_or_rig_is_rejected_with_flash_command(tmp_path_factory, tmp_path):
    directory = compile_stage(tmp_path_factory, "native")
    other_rig = write_project(
        tmp_path, get_stage().quantized_network, mpc=get_stage().mpc, rig=build_stage_rig(led=5)
    )
    with run_on_pty([str(get_image_path(directory, "native"))]) as port:
        for project, quantized_network, fault in [
            (directory, quantize(create_linear_gain()), "holds controller"),
            (other_rig, get_stage().quantized_network, "another rig"),
        ]:
            with (
                pytest.raises(WrongFirmwareError, match=f"{fault}.*Run: mpc2c flash .* {port}"),
                connect("esp32", project, quantized_network, port),
            ):
                pass
        with connect("esp32", directory, get_stage().quantized_network, port) as session:
            assert session.target == "native"


def test_unbuilt_target_is_reported(tmp_path):
    with pytest.raises(InputError, match="mpc2c build"), connect("native", tmp_path):
        pass


def test_missing_emulator_is_reported_with_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not is_emulator_available()
    with pytest.raises(MissingToolError, match=r"apt-get install .*qemu-system-misc"):
        compile_project(tmp_path, "emulator")


def test_upload_passes_port_and_reports_download_failure(monkeypatch, tmp_path):
    commands, result = [], SimpleNamespace(returncode=0, stdout="")
    with run_on_pty(["cat"]) as port:
        monkeypatch.setattr(
            subprocess, "run", lambda command, **_: commands.append(command) or result
        )
        upload_firmware(tmp_path, port)
        assert commands[0][3:] == ["run", "-e", "esp32dev", "-t", "upload", "--upload-port", port]
        result = SimpleNamespace(returncode=1, stdout="Installing\nHTTPClientError: ")
        with pytest.raises(MissingToolError, match="could not download"):
            upload_firmware(tmp_path, port)


def test_emulator_exit_during_session_is_reported(tmp_path_factory):
    directory = compile_stage(tmp_path_factory, "emulator")
    before = set(psutil.Process().children())
    with pytest.raises(LinkError, match="stopped"), connect("emulator", directory) as session:
        (emulator,) = set(psutil.Process().children()) - before
        emulator.kill()
        session.evaluate(np.zeros((10_000, 5)))


HOST_SCRIPT = """
import sys, time
from mpc2c.target.connect import run_on_pty
with run_on_pty(sys.argv[1:]):
    print(flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_emulator_exits_with_host_process(tmp_path_factory, signal_number):
    image = get_image_path(compile_stage(tmp_path_factory, "emulator"), "emulator")
    # A paused emulator, like hung firmware, does not notice that its port has closed.
    command = [sys.executable, "-c", HOST_SCRIPT, *get_launch_command("emulator", image), "-S"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as host:
        host.stdout.readline()
        started = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(signal_number)
    assert started
    for _ in range(100):
        _, started = psutil.wait_procs(started, timeout=0.05)
        if not (started := [p for p in started if not is_dead(p)]):
            break
    assert not started


def is_dead(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
