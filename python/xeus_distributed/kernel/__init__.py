"""The Python half of the xdistributed kernel."""
