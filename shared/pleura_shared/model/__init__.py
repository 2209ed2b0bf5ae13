"""The networks, their losses, and the file that holds them."""
