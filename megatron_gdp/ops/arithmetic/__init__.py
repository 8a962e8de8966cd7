"""The primitives that every kernel and reference is built from: `device.f` and `eager.f` give the same bits."""
