"""The manual's pages, and the code blocks in them."""

import re

from tests.support.processes import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_ADDRESS = re.compile(r"(?:127\.0\.0\.1|localhost|host|debugger):6064")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[name].read_text(), re.DOTALL | re.M)


def exchanges(name):
    """Return each command that a page shows typed at the prompt, with the output shown."""
    parts = (part for block in blocks(name, "text") for part in block.split("stepgate> ")[1:])
    return [part.rstrip("\n").partition("\n")[::2] for part in parts]


def pointed_at(code, server):
    return _ADDRESS.sub(server.address, code)
