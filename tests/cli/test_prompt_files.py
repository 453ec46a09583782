"""How files of prompts are told apart and read."""

import random

import pytest

from launcher.cli.prompt_files import read_prompts
from launcher.errors import InputError

PROSE = ["[WP] You wake up.", "{name} said", '"Hello," she said.', 'd = {"a": 1}', "42", "[1] A note", "  a\u2028b"]


def read(path, content):
    path.write_bytes(content.encode())
    return list(read_prompts([], None, path))


@pytest.mark.parametrize("first", PROSE)
def test_plain_text_has_a_prompt_on_each_line(tmp_path, first):
    prompts = read(tmp_path / "a.txt", "\ufeff" + "\r\n".join([first, " ", *PROSE]))
    assert [(raw.prompt, raw.extras) for raw in prompts] == [(line, {}) for line in [first, *PROSE]]
    assert prompts[1].origin.endswith("a.txt line 3")


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a"])
def test_json_lines_may_have_any_name_and_a_text_key(tmp_path, name):
    prompts = read(tmp_path / name, '\n{"id": 1, "text": "a"}\n\ufeff{"text": "kept", "prompt": [2]}\n')
    assert [(raw.prompt, raw.extras) for raw in prompts] == [("a", {"id": 1}), ([2], {"text": "kept"})]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.JSONL", "plain", "line 1 is not JSON"),
        ("a.txt", '{"prompt": "a"}\nplain', "line 2 is not JSON"),
        ("a.txt", 'A title\n{"prompt": "a"}', "line 2 looks like JSON"),
        ("a.txt", "{'prompt': 'a'}", "line 1 is not JSON"),
        ("a.txt", "{prompt: a}", "line 1 is not JSON"),
        ("a.txt", "{“prompt”: “a”}", "line 1 is not JSON"),
        ("a.txt", '{\n  "prompt": "a"\n}', "line 1 is not JSON"),
        ("a.txt", 'mpt": "a"}', "line 1 is not JSON"),
        ("a.txt", '["a", "b"]', "no key 'prompt' or 'text'"),
        ("a.txt", "[464, 3290]", "no key 'prompt' or 'text'"),
        ("a.txt", '{"input": "a"}', "no key 'prompt' or 'text'"),
        ("a.json", '[\n  {"prompt": "a"}\n]', "is one list"),
        ("a.csv", "id,prompt\n1,a", "is a table"),
        ("a.txt", " \n\n", "holds no prompts"),
    ],
)
def test_what_is_not_plain_text_is_never_taken_for_it(tmp_path, name, content, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path / name, content)


def test_json_lines_that_lost_any_one_piece_are_refused_or_still_json(tmp_path):
    whole = '{"id": 1, "prompt": "a b"}\n{"text": "c"}\n{"prompt": [4, 5]}\n'
    rng = random.Random(0)
    for _ in range(500):
        start = rng.randrange(len(whole))
        damaged = whole[:start] + whole[start + rng.randint(1, 30) :]
        try:
            prompts = read(tmp_path / "a", damaged)
        except InputError:
            continue
        assert not any(raw.prompt in damaged.splitlines() for raw in prompts), damaged
