"""Random signals and damage. `make stress` runs many; test_stress.py runs a few."""
