"""Opens, plans and rearranges tiny checkpoints, for the tests of several folders."""

import json
import os
from dataclasses import replace
from importlib.util import find_spec

import msgpack
import numpy as np
import pytest
from safetensors.numpy import save_file

import launcher
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import PlainFolder
from launcher.cli.convert import Target, convert
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.admission import plan_run
from launcher.preflight.planning import Planning
from launcher.preflight.stages import Preflight
from tests.command import launch
from tests.tiny import TOKENS

GPT2_YAML = f"family: gpt2\nlayers: 2\nheads: 4\nwidth: 48\nvocab_size: {TOKENS}\ncontext: 96\n"


def opened(config, **options):
    options = {name: os.fspath(value) if name != "step" else value for name, value in options.items()}
    preflight = Preflight(ModelOptions(os.fspath(config), **options), RunOptions())
    plan_run(preflight)
    return preflight


def headers(file):
    return Checkpoint(PlainFolder(file.parent), file.name).tensors


def check_predictions(tiny, config=None):
    options = {"max_new_tokens": 5, "temperature": 0, "logprobs": True, "ignore_eos": True}
    tiny.check(launcher.load(config or tiny).generate([[3, 0, 250, 7]], **options)[0])


def shard(tiny):
    (tiny.folder / "model.safetensors").unlink()
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tiny.tensors)}
    for file in set(files.values()):
        save_file({name: tiny.tensors[name] for name in files if files[name] == file}, tiny.folder / file)
    (tiny.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


needs_orbax = pytest.mark.skipif(not find_spec("orbax"), reason="orbax-checkpoint is not installed")


def without_weights(tiny):
    (tiny.folder / "model.safetensors").unlink()
    return tiny


def packed_flax(tree):
    def encode(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    return msgpack.packb(tree, default=encode)


def converted(tiny, folder, *options):
    launch("convert", "--config", tiny, "--output", folder, "--to", *options)
    return folder


def converted_here(config, output, to="safetensors", **options):
    """As `converted`, without the second that a new process takes."""
    convert(os.fspath(config), Target(to), output, **options)
    return output


def assert_same_model(first, second):
    """Asserts that two opened models would compute the same. A stored head that repeats the embedding is as none."""
    assert replace(first.spec, tied_head=False) == replace(second.spec, tied_head=False)
    for name in first.tensors.keys() | second.tensors.keys():
        ours, theirs = (each.tensors.get(name, each.tensors["embedding.weight"]).read() for each in (first, second))
        np.testing.assert_array_equal(ours.astype("f"), theirs.astype("f"), name)


def planning(config, devices, **options):
    return Planning(Preflight(ModelOptions(str(config)), RunOptions(devices=devices, **options), weights_optional=True))
