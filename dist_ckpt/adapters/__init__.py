"""Turns DTensors, modules, optimizers and other stateful objects into leaves, and back."""
