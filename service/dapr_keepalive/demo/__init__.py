"""Holds the demo, and the local cluster that it and the tests run on."""
