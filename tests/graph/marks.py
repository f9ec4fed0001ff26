"""Marks for the tests that need an optional library."""

from importlib.util import find_spec

import pytest

needs_bfloat16 = pytest.mark.skipif(find_spec("ml_dtypes") is None, reason="needs ml-dtypes")
