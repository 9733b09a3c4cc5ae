"""A program written against a release keeps working. Lines are added to names.txt, and never taken out."""

from pathlib import Path

from tests.compatibility.names import names

RELEASED = set(Path(__file__).with_name("names.txt").read_text().splitlines())


def test_no_released_name_is_gone():
    assert sorted(RELEASED - names()) == []


def test_no_name_becomes_public_by_accident():
    assert sorted(names() - RELEASED) == [], "make it private, or add it to names.txt to keep it for good"
