import shutil

import pytest

from mpc2c.cli.commands import check_installation
from mpc2c.errors import MissingToolError


def test_complete_installation_reports_nothing_missing(capsys):
    check_installation()
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("ok") and "qemu-system-xtensa" in line for line in lines)
    assert not any(line.startswith("missing") for line in lines)


def test_missing_emulator_is_explained_and_not_an_error(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", shutil.which("cc"))
    monkeypatch.setenv("PATH", str(tmp_path))
    check_installation()
    output = capsys.readouterr().out
    for package in ("gcc-xtensa-lx106", "llvm-22", "qemu-system-misc"):
        assert f"apt-get install {package}" in output


def test_missing_compiler_is_an_error(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(MissingToolError, match="C compiler"):
        check_installation()
