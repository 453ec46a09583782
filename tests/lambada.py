"""lm-evaluation-harness's `lambada_openai`."""


def as_pair(passage):
    """The target is the last word, with all the white space before it."""
    context = passage.rpartition(" ")[0].rstrip()
    return context, passage[len(context) :]
