"""Schedules for sm_90 in Gluon. They give the bits of the portable kernels."""
