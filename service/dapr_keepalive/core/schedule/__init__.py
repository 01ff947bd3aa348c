"""Decides which worker is Touched next, and what each outcome means."""
