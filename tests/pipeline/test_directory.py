import json

import pytest

from mpc2c.errors import InputError
from mpc2c.pipeline import directory as directory_module
from mpc2c.pipeline.directory import MANIFEST_FILE, RunDirectory
from support.runs import read_tree


def test_tracked_files_are_replaced_by_a_later_command(tmp_path):
    for text in ("old", "new"):
        with RunDirectory(tmp_path) as directory:
            directory.write_files({"c/a.c": text})
    assert (tmp_path / "c/a.c").read_text() == "new"
    assert not (tmp_path / "edited").exists()


def test_untracked_file_blocks_the_whole_write(tmp_path):
    (tmp_path / "b").write_text("user")
    with (
        RunDirectory(tmp_path) as directory,
        pytest.raises(InputError, match="not written by mpc2c"),
    ):
        directory.write_files({"a": "x", "b": "x"})
    assert (tmp_path / "b").read_text() == "user"
    assert not (tmp_path / "a").exists()


def test_untracked_dangling_symlink_is_not_overwritten(tmp_path):
    (tmp_path / "a").symlink_to("elsewhere")
    with RunDirectory(tmp_path) as directory, pytest.raises(InputError):
        directory.write_files({"a": "x"})


def test_remove_keeps_untracked_files_and_their_directory(tmp_path):
    with RunDirectory(tmp_path) as directory:
        directory.write_files({"c/a.c": "x", "d/e/b.c": "x"})
        (tmp_path / "c/user.c").write_text("user")
        directory.remove_files(["c/a.c", "c/user.c", "d/e/b.c"])
    assert [path.name for path in (tmp_path / "c").iterdir()] == ["user.c"]
    assert not (tmp_path / "d").exists()


def test_each_modified_version_is_moved_and_reported(tmp_path):
    notes = []
    with RunDirectory(tmp_path, notes.append) as directory:
        directory.write_files({"c/a.c": "generated"})
        for edit in ("first", "second"):
            (tmp_path / "c/a.c").write_text(edit)
            assert not directory.is_unmodified("c/a.c")
            directory.write_files({"c/a.c": "generated"})
    assert (tmp_path / "c/a.c").read_text() == "generated"
    assert [(tmp_path / f"edited/{n}/c/a.c").read_text() for n in (1, 2)] == ["first", "second"]
    assert len(notes) == 2


def test_interrupted_write_leaves_a_writable_directory(tmp_path, monkeypatch):
    write = directory_module.write_atomically

    def crash_at_b(path, content):
        if path.name == "b":
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directory_module, "write_atomically", crash_at_b)
        with RunDirectory(tmp_path) as directory:
            directory.write_files({"a": "1", "b": "1"})
    with RunDirectory(tmp_path) as directory:
        assert directory.is_unmodified("a") and not directory.is_unmodified("b")
        directory.write_files({"a": "2", "b": "2"})
        assert directory.is_unmodified("a") and directory.is_unmodified("b")


def test_lock_excludes_a_second_process(tmp_path):
    with RunDirectory(tmp_path), pytest.raises(InputError, match="another mpc2c"):
        RunDirectory(tmp_path).__enter__()
    with RunDirectory(tmp_path) as directory:
        directory.write_files({"a": "x"})


def test_output_path_that_is_a_file_is_rejected(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match="as a directory"):
        RunDirectory(tmp_path / "a").__enter__()


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"format": 1, "fil', "corrupt"),
        ("[]", "corrupt"),
        (json.dumps({"format": 1, "files": {"../a": "0"}, "state": {}}), "corrupt"),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, manifest, message):
    (tmp_path / MANIFEST_FILE).write_text(manifest)
    with pytest.raises(InputError, match=message):
        RunDirectory(tmp_path).__enter__()


def test_error_rolls_back_every_kind_of_change(tmp_path):
    with RunDirectory(tmp_path) as directory:
        directory.write_files({"c/replaced": "1", "c/edited": "1", "d/removed": "1"})
    (tmp_path / "c/edited").write_text("user")
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/cache").write_text("1")
    (tmp_path / ".mpc2c.lock").unlink(missing_ok=True)
    before, paths_before, notes = read_tree(tmp_path), set(tmp_path.rglob("*")), []
    with pytest.raises(InputError), RunDirectory(tmp_path, notes.append) as directory:
        directory.archive_initial_files("a reason")
        for text in ("2", "3"):
            directory.write_files({"c/replaced": text, "c/edited": text, "e/f/new": text})
        directory.remove_files(["d/removed"])
        directory.back_up("tool")
        (tmp_path / "tool/cache").write_text("2")
        raise InputError("a late error")
    assert (read_tree(tmp_path), set(tmp_path.rglob("*")), notes) == (before, paths_before, [])


def test_error_removes_a_directory_that_the_command_created(tmp_path):
    with pytest.raises(InputError), RunDirectory(tmp_path / "runs/new") as directory:
        directory.write_files({"c/a.c": "x"})
        raise InputError("a late error")
    assert list(tmp_path.iterdir()) == []
