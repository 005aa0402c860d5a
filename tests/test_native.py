import pytest

from mpc2c import native


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_cached_library_is_compiled_again(tmp_path, monkeypatch, fraction):
    monkeypatch.setattr(native, "CACHE_DIRECTORY", tmp_path)
    sources = {"answer.c": "int get_answer(void) { return 42; }"}
    with monkeypatch.context() as patch:  # A loaded library would be reused without being read.
        patch.setattr(native.ctypes, "CDLL", str)
        native.load_library(sources)
    (path,) = tmp_path.rglob("*.so")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert native.load_library(sources).get_answer() == 42
    monkeypatch.setenv("CC", "false")
    assert native.load_library(sources).get_answer() == 42
