"""Make text from the network or from a user's labels safe to write in a line of output."""

MAX_NAME_LENGTH = 63  # the limit of a DNS label


def replace_unprintable(text: str) -> str:
    """Return `text` with a replacement for each control character, line break or format mark."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def sanitize_text(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Truncate `text` to `max_length`, and replace the characters that are not printable."""
    text = text[:max_length]
    return text if text.isprintable() else replace_unprintable(text)
