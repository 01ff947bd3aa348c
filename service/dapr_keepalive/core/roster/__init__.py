"""Turns the records that a source reads into the workers that the scheduler keeps."""
