"""TVGTANet (Liu, Qiu and Wei, ACM Multimedia 2025), joined with the federated model. It sees no source data."""
