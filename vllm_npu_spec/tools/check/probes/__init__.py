"""A probe returns a remark for its row, or raises. AssertionError means a wrong result."""
