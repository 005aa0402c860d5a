"""The CC environment variable is parsed by the conventions of the operating system."""

import pytest

from mpc2c import native
from mpc2c.errors import MissingToolError


@pytest.mark.parametrize(
    ("system", "value", "expected"),
    [
        ("Windows", r"C:\mingw\bin\gcc.exe", [r"C:\mingw\bin\gcc.exe"]),
        ("Windows", r"C:\Program Files\clang.exe", [r"C:\Program Files\clang.exe"]),
        ("Windows", r"C:\mingw\bin\gcc.exe -m64", ["C:/mingw/bin/gcc.exe", "-m64"]),
        ("Windows", r'"C:\Program Files\clang.exe" -m64', ["C:/Program Files/clang.exe", "-m64"]),
        ("Linux", r"/opt/my\ tools/gcc -m64", ["/opt/my tools/gcc", "-m64"]),
        ("Linux", " ", ["cc"]),
    ],
)
def test_cc_is_split_into_program_and_arguments(monkeypatch, system, value, expected):
    monkeypatch.setenv("CC", value)
    monkeypatch.setattr(native.platform, "system", lambda: system)
    monkeypatch.setattr(native.shutil, "which", lambda program: program == expected[0])
    assert native.find_compiler() == expected


def test_unbalanced_quote_in_cc_is_reported(monkeypatch):
    monkeypatch.setenv("CC", '"gcc')
    with pytest.raises(MissingToolError, match="cannot parse CC"):
        native.find_compiler()
