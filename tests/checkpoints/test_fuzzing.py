"""Whatever a file holds, its reader gives a model or an InputError."""

import contextlib
import io
import pickle
import pickletools
import random

import numpy as np
import pytest
import sentencepiece

from launcher import InputError
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import PlainFolder
from launcher.checkpoints.formats.damage import damage_explained
from launcher.checkpoints.formats.pickles import Placeholder, unpickle
from launcher.tokenizer.loading import carried_tokenizer, read_tokenizer
from tests.ggml_files import Q4_1, save_ggml, save_llmc, save_llmc_tokenizer
from tests.opening import converted_here
from tests.tiny import make_tiny
from tests.torch_files import pickled_object, save_torch

ROUNDS = 200
MATRIX = np.ones((2, 3), "f")


def write_torch(_tiny, path):
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 3, "block_size": 2}
    tree = {"model": {"wte.weight": MATRIX}, "config": pickled_object("a.GPTConfig", **sizes), 1: {2}}
    save_torch(tree, path, legacy=True)  # which has no checksum to refuse the damage first


def write_split(_tiny, path):
    save_torch(MATRIX, path.with_name("b0.pt"))
    path.with_name("b1").write_bytes(bytes(12))
    save_torch({"wte.weight": "a/b0.pt", "wpe.weight": ("a/b1", (2, 3))}, path, legacy=True)


def write_sentencepiece(path):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a boat came in"]), model_writer=file, vocab_size=13, minloglevel=2,
            hard_vocab_limit=False, normalization_rule_name="identity", num_threads=1,
        )  # fmt: skip


WEIGHTS = {
    "ggml": lambda tiny, path: save_ggml(tiny, path, Q4_1, 1),
    "gguf": lambda tiny, path: converted_here(tiny, path, "gguf", dtype="q8_0"),
    "llm.c": save_llmc,
    "torch": write_torch,
    "split": write_split,
}
TOKENIZERS = {
    "spiece.model": write_sentencepiece,
    "vocab.txt": lambda path: path.write_text("[UNK]\na\n##b\n灯\n", "utf-8"),
    "meta.pkl": lambda path: path.write_bytes(pickle.dumps({"vocab_size": 2, "stoi": {"a": 0, "b": 1}})),
    "gpt2_tokenizer.bin": save_llmc_tokenizer,
}


def damaged(path):
    """Rewrites a file again and again, mostly near its start, where the headers are."""
    whole, chance = path.read_bytes(), random.Random(0)
    for _ in range(ROUNDS):
        content = bytearray(whole)
        place = chance.randrange(min(len(whole), chance.choice([48, 600, 8000])))
        word = chance.choice([chance.randbytes(1), chance.randbytes(4), bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f"])
        content[place : place + len(word)] = word
        path.write_bytes(content[: chance.randrange(len(whole))] if chance.random() < 0.1 else content)
        yield


@pytest.mark.parametrize("write", WEIGHTS.values(), ids=WEIGHTS)
def test_damaged_weights(tmp_path, write):
    path, refused = tmp_path / "model.bin", 0
    write(make_tiny(tmp_path / "source", layers=1, head_dim=8, context=4), path)
    for _ in damaged(path):
        checkpoint = Checkpoint(PlainFolder(tmp_path), path.name)
        try:
            carried_tokenizer(checkpoint)
            assert all(tensor.read().shape == tensor.shape for tensor in checkpoint.tensors.values())
        except InputError:
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("name", TOKENIZERS)
def test_damaged_tokenizers(tmp_path, name):
    TOKENIZERS[name](tmp_path / name)
    read_tokenizer(PlainFolder(tmp_path), name)
    refused = 0
    for _ in damaged(tmp_path / name):
        try:
            assert read_tokenizer(PlainFolder(tmp_path), name).tokenizer.get_vocab_size() > 0
        except InputError:
            refused += 1
    assert refused > 0


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_are_pickles_own(protocol):
    value = {"a": [1, -(2**70), 0.5, None, True], 3: ("灯", (), {"b": {}}), None: [[]] * 2}
    assert unpickle(io.BytesIO(pickle.dumps(value, protocol))) == value


def test_random_opcodes():
    chance = random.Random(0)
    plain = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes if opcode.arg is None]
    operands = [
        b"cos\ngetcwd\n",
        b"ccollections\nOrderedDict\n",
        b"K\x01",
        b"\x8c\x01a",
        b"q\x00",
        b"h\x00",
        b")",
        b"(",
    ]
    kinds = set()
    for _ in range(20_000):
        program = b"".join(chance.choices(plain + 4 * operands, k=chance.randrange(1, 10))) + pickle.STOP
        with contextlib.suppress(InputError), damage_explained("a pickle"):
            kinds.add(type(unpickle(io.BytesIO(program))))
    assert kinds == {Placeholder, dict, list, tuple, str, int, bool, type(None)}
