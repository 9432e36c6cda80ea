"""A conformance suite for the authors of strategies."""
