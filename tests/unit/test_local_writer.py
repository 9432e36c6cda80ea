"""A large local file has room reserved ahead, which must leave no trace."""

import threading

import pytest

import dist_ckpt

PIECE = bytes(range(256)) * 4096


@pytest.mark.parametrize("hint_mb", [0, 64, 70, 500])
def test_a_wrong_size_hint_changes_neither_content_nor_room(tmp_path, hint_mb):
    file, threads = tmp_path / "file", threading.active_count()
    with dist_ckpt.open_store(tmp_path).create("file", hint_mb << 20) as writer:
        for count in range(1, 71):
            writer.write([PIECE])
            assert file.stat().st_size == count * len(PIECE)
    assert file.read_bytes() == PIECE * 70
    assert file.stat().st_blocks * 512 < 72 << 20
    assert threading.active_count() <= threads


def test_a_failed_write_leaves_no_thread_and_no_reserved_room(tmp_path):
    store, threads = dist_ckpt.open_store(tmp_path), threading.active_count()
    with pytest.raises(ZeroDivisionError), store.create("file", 1 << 30) as writer:
        writer.write([PIECE] * 9)
        raise ZeroDivisionError
    assert (tmp_path / "file").stat().st_blocks * 512 < 11 << 20
    assert threading.active_count() <= threads
