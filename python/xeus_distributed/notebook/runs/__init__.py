"""Kept runs: what is noted of each, listing and showing them, and fetching their saves from other machines."""
