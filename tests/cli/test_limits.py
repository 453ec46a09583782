"""Input past a limit is refused in little time and memory."""

import pickle
import resource
import struct
import sys
import zipfile

import pytest

from tests.command import launch

LARGE = 8 << 30  # as a hole, it takes no disk
CAPS = [(resource.RLIMIT_CPU, 20), (resource.RLIMIT_DATA, 1 << 30)]


def sparse(start, end=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(LARGE)
            file.seek(0, 2)
            file.write(end)

    return write


def written(content):
    return lambda path: path.write_bytes(content)


def zipped_pickle(content):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", content)

    return write


def doubling_tuples():
    """An OrderedDict whose key would take 2 ** 99 steps to hash."""
    return b"\x80\x02ccollections\nOrderedDict\n)" + b"q\x00h\x00\x86" * 99 + b"N\x86\x85\x85R" + pickle.STOP


def shared_lists():
    """A checkpoint whose lists would take 80 ** 6 steps to walk or to print."""
    nest = [1]
    for _ in range(6):
        nest = [nest] * 80
    return pickle.dumps({"model_args": dict.fromkeys(("n_layer", "n_head", "n_embd", "block_size"), nest)}, 2)


GGUF = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a"
ALIASES = b"a0: &a0 [x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(99))
ZIP_END = struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, 3 << 30, 0, 0)
PAST_A_LIMIT = {
    "a large config": ("--config", "a.yaml", sparse(b"family: gpt2\n"), "over the limit"),
    "deep YAML": ("--config", "a.yaml", written(b"a: " + b"[" * 500_000), "nested too deeply"),
    "deep JSON": ("--config", "a.json", written(b"[" * 500_000), "nested too deeply"),
    "aliases": ("--config", "a.yaml", written(ALIASES), "alias"),
    "many layers": ("--config", "a.json", written(b'{"model_type": "gpt2", "n_layer": 1e9}'), "1 to 4,096"),
    "a large header": ("--checkpoint", "a.bin", sparse(struct.pack("<Q", 3 << 30) + b"{"), "header is over"),
    "a large directory": ("--checkpoint", "a.bin", sparse(b"PK\x03\x04", ZIP_END), "directory is over"),
    "a large index": ("--checkpoint", "a.index", sparse(b""), "is over"),
    "many Flax values": ("--checkpoint", "a.bin", sparse(b"\x81\xa1a\xdd\xff\xff\xff\xff"), "entries"),
    "deep Flax": ("--checkpoint", "a.bin", written(b"\x81\xa1a" * 100_000), "recursion"),
    "a slow pickle": ("--checkpoint", "a.bin", zipped_pickle(doubling_tuples()), "state_dict"),
    "many objects": ("--checkpoint", "a.bin", zipped_pickle(b"ca\nb\n" * 1_000_000), "entries"),
    "shared lists": ("--checkpoint", "a.bin", zipped_pickle(shared_lists()), "whole number"),
    "many GGML tokens": ("--checkpoint", "a.bin", sparse(b"lmgg" + struct.pack("<7i", *[2**30] * 7)), "over 1,048,576"),
    "a long GGUF text": ("--checkpoint", "a.bin", sparse(GGUF + struct.pack("<IQ", 8, 3 << 30)), "header is over"),
    "a long GGUF array": ("--checkpoint", "a.bin", sparse(GGUF + struct.pack("<IIQ", 9, 8, 2**29)), "over 1,048,576"),
    "many llm.c layers": (
        "--checkpoint",
        "a.bin",
        sparse(struct.pack("<8i", 20240326, 3, 8, 8, 2**30, 1, 1, 8)),
        "4,096",
    ),
    "a large SentencePiece model": ("--tokenizer", "spiece.model", written(bytes(17 << 20)), "over 16,777,216"),
    "many WordPieces": ("--tokenizer", "vocab.txt", written(b"\n" * 2**21), "over 1,048,576"),
    "a large tokenizer": ("--tokenizer", "tokenizer.json", sparse(b"{"), "over the limit"),
    "a large prompt": ("--prompt", "a.txt", sparse(b"a" * 5_000_000), "over the limit"),
    "a long line": ("--prompts", "a.jsonl", sparse(b"a"), "over the limit"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize(("option", "name", "write", "words"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_little_time_and_memory(tiny, tmp_path, option, name, write, words):
    write(tmp_path / name)
    options = {"--config": tiny.folder, option: tmp_path / name}
    result = launch("predict", "text", *(word for pair in options.items() for word in pair), limits=CAPS, status=None)
    (tmp_path / name).unlink()
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
