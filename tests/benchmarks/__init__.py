"""Measures performance, as ratios within one run. No benchmark is a test."""
