"""`tf.compat`: between text and bytes."""


def as_bytes(bytes_or_text: str | bytes, encoding: str = "utf-8") -> bytes:
    return bytes_or_text if isinstance(bytes_or_text, bytes) else bytes(bytes_or_text, encoding)


def as_text(bytes_or_text: str | bytes, encoding: str = "utf-8") -> str:
    return bytes_or_text if isinstance(bytes_or_text, str) else str(bytes_or_text, encoding)
