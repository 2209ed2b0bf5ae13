"""What a coordinator's operator does and sees."""
