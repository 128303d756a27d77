"""What runs on other machines, or towards them, before there is a rank."""
