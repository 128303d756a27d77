"""What a loop has changed in the objects that it can reach, and how that is put back in place."""
