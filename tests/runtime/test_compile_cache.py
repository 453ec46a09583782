"""Compiled programs on disk: ours on the CPU, and JAX's own cache as an accelerator would use it."""

import json
import sys

import jax
import numpy as np
import pytest

from launcher.runtime.compile_cache import compile_cached
from launcher.util.cache import read_cached, write_cached
from tests.command import launch

pytestmark = pytest.mark.bounds

AS_AN_ACCELERATOR = """
import json, jax, numpy as np
from launcher.runtime import compile_cache
compile_cache._is_cpu = lambda mesh: False
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
x = np.arange(3, dtype=np.float32)
jax.jit(lambda x: x - 1)(x)  # as a host program might, before the cache has a folder
program = compile_cache.compile_cached("", lambda: jax.jit(lambda x: 2 * x), [x], jax.make_mesh((1,), ("data",)))
assert program(x).tolist() == [0, 2, 4]
print(json.dumps([events.count("/jax/compilation_cache/cache_hits"), jax.config.jax_compilation_cache_max_size]))
"""


def hits_and_bound(root, **settings):
    settings |= {"JAX_PLATFORMS": "cpu", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0, "LAUNCH_CACHE_DIR": root}
    return json.loads(launch(start=[sys.executable, "-c", AS_AN_ACCELERATOR], **settings).stdout)


def test_an_accelerator_uses_jaxs_cache_in_a_private_bounded_folder_and_replaces_a_damaged_entry(tmp_path):
    assert hits_and_bound(tmp_path) == [0, 2 << 30]
    (entry,) = tmp_path.glob("jax/*-cache")
    entry.write_bytes(entry.read_bytes()[:100])  # as a run leaves it that is killed while writing
    assert hits_and_bound(tmp_path) == [0, 2 << 30]
    assert hits_and_bound(tmp_path, JAX_COMPILATION_CACHE_MAX_SIZE=10**6) == [1, 10**6]
    assert [folder.name for folder in tmp_path.iterdir()] == ["jax"]
    assert (tmp_path / "jax").stat().st_mode & 0o777 == 0o700


def test_the_users_own_cache_is_left_as_it_is(tmp_path):
    assert hits_and_bound(tmp_path / "ours", JAX_COMPILATION_CACHE_DIR=tmp_path / "theirs") == [0, -1]
    assert hits_and_bound(tmp_path / "ours", JAX_ENABLE_COMPILATION_CACHE="false") == [0, -1]
    assert [folder.name for folder in tmp_path.iterdir()] == ["theirs"]


def test_a_program_that_does_not_load_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_CACHE_DIR", str(tmp_path))
    x = np.arange(3, dtype=np.float32)
    traced = []

    def jitted():
        traced.append(True)
        return jax.jit(lambda x: 2 * x)

    def doubled():
        return compile_cached("double", jitted, [x], jax.make_mesh((1,), ("data",)))(x).tolist()

    assert doubled() == [0, 2, 4]
    entry = max((tmp_path / "programs").iterdir(), key=lambda path: path.stat().st_size)
    write_cached(entry.parent, entry.stem, read_cached(entry.parent, entry.stem)[:200])  # its checksum is right
    assert doubled() == doubled() == [0, 2, 4]
    assert len(traced) == 2
