"""Gated delta product models whose training, prefill, decode and speculation give the same bits."""
