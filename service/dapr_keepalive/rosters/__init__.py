"""Reads the stores in which workers are persisted. Each source yields raw records, which the core classifies."""
