"""The parts of the page. Each shows what public commands return."""
