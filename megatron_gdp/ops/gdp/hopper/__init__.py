"""Schedules for Hopper, written in Gluon. Each has the bits of its portable kernels and answers to their reference."""
