"""Random kills and corruptions. `make stress` runs many; tests/test_stress.py runs a few."""
