"""Tells a binary file from a text file, since the advice for text in a wrong encoding would ruin one."""

_LATER_GGML = (
    "a GGML model in llama.cpp's GGMF or GGJT form, which launch does not read. Use the checkpoint that it came from."
)
_UNREAD_MODELS = {
    **dict.fromkeys((b"fmgg", b"tjgg"), _LATER_GGML),
    (20240327).to_bytes(4, "little"): "a debugging dump of llm.c, not its weights. Use the model's own .bin file.",
    (20240328).to_bytes(4, "little"): "llm.c's tokenizer, not its weights. Use the model's own .bin file.",
}
TELLING_BYTES = 4096  # of a file's start, which `is_binary` looks at
_CONTROLS = bytes({*range(32)} - {*b"\t\n\f\r\x1b"})


def unread_model(start: bytes) -> str | None:
    """What follows 'FILE is', for a model in a format that we know and do not read."""
    return _UNREAD_MODELS.get(start[:4])


def is_binary(start: bytes) -> bool:
    """Whether a file's start has control codes. UTF-16 and UTF-32 are told by their mark or their zeros."""
    if start.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")):
        return False
    sample = start[:TELLING_BYTES]
    if bytes(4) in sample:
        return True
    return not set(_CONTROLS).isdisjoint(sample.replace(b"\0", b""))
