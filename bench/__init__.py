"""`./run bench`: times cells from a kernel client, ours and the peers' in turn, and checks each result."""
