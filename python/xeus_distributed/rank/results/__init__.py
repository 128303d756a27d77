"""Packs a rank's results and saves for the notebook."""
