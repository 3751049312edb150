import errno

import pytest

from fastdet.errors import FastdetError
from fastdet.files import atomic_write


def write_then_raise(path, error):
    with atomic_write(path) as temporary:
        temporary.write_text("half")
        raise error


def test_the_file_changes_only_at_the_end(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("old")
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert temporary.name == "log.csv"
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), FastdetError, r"log\.csv: No space left"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(tmp_path, error, raised, message):
    path = tmp_path / "log.csv"
    path.write_text("old")
    with pytest.raises(raised, match=message):
        write_then_raise(path, error)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FastdetError, match="absent"), atomic_write(tmp_path / "absent" / "file"):
        pass
