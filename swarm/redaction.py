"""Recognising a run's key in text, whole or damaged, so that no message or log line repeats it.

Whatever follows the address of a join string is a key. Without the address, a key is known only by how it looks:
base64 mixes capitals, small letters and digits at random, where the names of files and models are made of words.
"""

import os
import re

# A path drops one slash of the scheme, and on Windows turns the others round.
_AFTER_ADDRESS = re.compile(r"(swarm:[/\\]+[^/\\\s]+:\d+[/\\]+)\S*[^\s'\":;,.]", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9_-]{24,}")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{3,}|[0-9]{3,}")
_MOST_OF_A_KEY = 65  # of its 86 characters; the random names that services give to folders are shorter


def redact(text: str) -> str:
    """The text with `<key>` in place of anything that may be a key, or a large piece of one."""
    text = _AFTER_ADDRESS.sub(r"\1<key>", text)
    return _BASE64.sub(lambda match: "<key>" if _looks_random(match[0]) and not _is_path(match) else match[0], text)


def holds_key(text: str) -> bool:
    """Whether the text is so surely a join string, or most of one, that it cannot be meant as a path or a name."""
    if _AFTER_ADDRESS.search(text):
        return True
    return any(len(piece) >= _MOST_OF_A_KEY and _looks_random(piece) for piece in _BASE64.findall(text))


def _is_path(match: re.Match[str]) -> bool:
    """A compact run name, such as d512L8H8_lr3e4Bs64Wd01, looks random too. But a file or folder has that name."""
    return os.path.exists(re.split(r"[\s'\"=]", match.string[: match.end()])[-1])


def _looks_random(piece: str) -> bool:
    """Short parts, as in lr3e-4_bs32, and parts in one case, as in a hex digest, do not count."""
    parts = [part for part in re.findall(r"[A-Za-z0-9]{8,}", piece) if part not in (part.lower(), part.upper())]
    outside_words = sum(len(_WORD_OR_NUMBER.sub("", part)) for part in parts)
    return outside_words >= min(len(piece) / 2, 18)  # in a key it is three quarters, in a long class name a third
