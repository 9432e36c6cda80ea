"""Random kills and corruptions. `make stress` runs many; test_stress.py runs a few."""
