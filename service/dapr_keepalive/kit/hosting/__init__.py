"""Runs the kit inside a FastAPI app."""
