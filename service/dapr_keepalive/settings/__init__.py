"""Defines, parses and documents the settings."""
