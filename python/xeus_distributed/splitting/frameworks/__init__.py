"""What frameworks need of a split cell beyond the sharing of rows. Each adapter lasts for the cell."""
