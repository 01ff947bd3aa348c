"""Runs real processes and servers for the tests, the benchmarks and the soak, all on loopback."""
