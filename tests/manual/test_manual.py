"""The README and the guides are true: their commands run, their links lead somewhere, and they leave nothing out."""

import importlib
import operator
import os
import re

import pytest

import swarm
from tests.compatibility.names import names
from tests.manual import options, pages
from tests.manual.reader import Reader
from tests.processes import ROOT

CHECKED_ELSEWHERE = {"docs/several-machines.md": "make machines", "docs/install.md": "make installs"}
ON_THE_CODE = [f"docs/{name}.md" for name in ("architecture", "protocol", "codec", "cuda")]
GUIDES = [page for page in pages.PAGES if page not in (*CHECKED_ELSEWHERE, *ON_THE_CODE) and pages.commands(page)]


@pytest.mark.timeout(900)
@pytest.mark.long
@pytest.mark.parametrize("page", GUIDES)
def test_its_commands_run(page, shell):
    Reader(shell).follow(page)


@pytest.mark.parametrize("page", pages.PAGES)
def test_its_links_lead_somewhere(page):
    for link in pages.links(page):
        path, _, anchor = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page
        assert (ROOT / target).exists(), link
        assert not anchor or anchor in pages.anchors(target), link


def test_the_tour_of_a_round_names_functions_that_exist():
    stops = re.findall(r"^\|[ \d]*\| `([\w/]+)\.py` \| (.+?) \|", pages.text_of("docs/architecture.md"), re.MULTILINE)
    assert len(stops) > 10
    for file, functions in stops:
        module = importlib.import_module("swarm." + file.replace("/", "."))
        for name in re.findall(r"`([\w.]+)`", functions):
            assert operator.attrgetter(name)(module).__module__ == module.__name__


def test_the_readme_leads_to_every_page():
    assert {*pages.PAGES} - {"README.md", *pages.links("README.md")} == set()


def test_the_page_of_options_is_up_to_date():
    assert options.PAGE.read_text(encoding="utf-8") == options.page(), "run `make docs`"


def test_every_flag_is_in_the_manual():
    manual = pages.text_of("docs/commands.md") + pages.text_of("docs/options.md")
    flags = {name.split()[-1] for name in names() if name.startswith("swarm ") and " --" in name} - {"--help"}
    assert sorted(flags - {*re.findall(r"--[\w-]+", manual)}) == []


def test_every_class_and_member_is_in_the_manual():
    words = {*re.findall(r"\w+", pages.text_of("docs/python.md") + pages.text_of("docs/own-model.md"))}
    members = {found[2] for name in names() if (found := re.match(r"swarm\.(?!Config)([A-Z]\w+)\.(\w+)", name))}
    assert sorted({*members, *swarm.__all__} - words) == []
