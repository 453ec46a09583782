"""Tiny fine-tunes with chat templates."""

from tests.originals import write_json
from tests.tiny import TOKENS, byte_tokenizer, make_tiny

START, STOP = TOKENS, TOKENS + 1
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def make_chatty(folder, template=CHATML, *, special=True, **options):
    """A GPT-Neo with ChatML's two marks as added tokens."""
    tiny = make_tiny(folder, "gpt_neo", vocab=TOKENS + 2, **options)
    tokenizer = byte_tokenizer()
    add = tokenizer.add_special_tokens if special else tokenizer.add_tokens
    add(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(tiny.folder / "tokenizer.json"))
    write_json(tiny.folder / "tokenizer_config.json", {"chat_template": template})
    return tiny


def user(content, **others):
    return {"role": "user", "content": content, **others}
