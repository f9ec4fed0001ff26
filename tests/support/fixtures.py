"""The small broken training programs in tests/fixtures."""

from tests.support.processes import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def line_of(program, label):
    """The number of the line that ends in `# line: LABEL`."""
    lines = program.read_text().splitlines()
    return next(n for n, line in enumerate(lines, start=1) if line.endswith(f"# line: {label}"))
