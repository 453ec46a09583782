import errno
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from launcher.errors import InputError
from launcher.util.large_cache import LargeEntry, NotStored, gigabytes_setting


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_CACHE_DIR", str(tmp_path))
    return tmp_path / "large"


def entry(key, most_bytes=10**8):
    return LargeEntry("large", key, most_bytes)


def store(key, content, most_bytes=10**8):
    entry(key, most_bytes).write([content], len(content))
    return entry(key).path


def read(key):
    mapped = entry(key).map(stays_resident=False)
    return mapped and bytes(mapped.content)


def test_parts_of_any_size_come_back_joined_from_a_private_file():
    parts = [random.Random(size).randbytes(size) for size in (5, 0, (2 << 20) - 5, 3 << 20, 1)]
    entry("a").write(parts, sum(map(len, parts)))
    assert read("a") == b"".join(parts)
    assert stat.S_IMODE(entry("a").path.stat().st_mode) == 0o600


def test_a_damaged_cut_or_foreign_entry_is_a_miss():
    path = store("a", b"0123456789")
    whole = path.read_bytes()
    shutil.copy(path, entry("b").path)
    assert read("b") is None
    for place in range(len(whole)):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(content)
            assert read("a") is None


def test_a_folder_that_others_can_write_is_not_used(folder):
    store("a", b"content")
    folder.chmod(0o777)
    assert read("a") is None
    with pytest.raises(NotStored, match="you alone"):
        store("b", b"content")


def test_the_entry_used_longest_ago_goes_and_its_mapping_lives_on():
    for age, key in enumerate("ab"):
        store(key, key.encode() * 100)
        mapped = entry(key).map(stays_resident=False)
        os.utime(entry(key).path, (age, age))
    read("a")
    store("c", b"c" * 100, most_bytes=250)
    assert [key for key in "abc" if read(key)] == ["a", "c"]
    assert mapped.content == b"b" * 100
    with pytest.raises(NotStored, match="over its bound"):
        store("d", b"d" * 300, most_bytes=250)
    assert read("a") and read("c")


def test_a_tenth_of_the_disk_stays_free(folder, monkeypatch):
    def usage(_):
        return SimpleNamespace(total=1000, free=350 - sum(path.stat().st_size for path in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store("a", bytes(200))
    with pytest.raises(NotStored, match="would leave its disk"):
        store("b", bytes(300))
    assert read("a")
    store("c", bytes(200))
    assert [key for key in "abc" if read(key)] == ["c"]


def test_failed_and_killed_writers_leave_nothing(folder):
    def parts():
        yield b"start"
        raise OSError(errno.ENOSPC, "No space left on device")

    failing = entry("a")
    killed = folder / ".b.launch.unfinished-x"
    killed.mkdir()
    (killed / "new").write_bytes(b"half")
    with pytest.raises(NotStored, match="No space"):
        failing.write(parts(), 10)
    assert os.listdir(folder) == ["lock"]


def test_writers_at_once_take_turns():
    contents = [bytes([number]) * 100_000 for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store, "aabb", contents))
    assert read("a") in contents[:2] and read("b") in contents[2:]


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "20GB"])
def test_a_bound_must_be_a_number_of_gigabytes(monkeypatch, text):
    monkeypatch.setenv("BOUND", text)
    with pytest.raises(InputError, match="BOUND is"):
        gigabytes_setting("BOUND", 1)
