"""`pleura review`: reading results in a browser, and correcting them into labels."""
