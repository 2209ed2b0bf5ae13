"""HTTPS, mutual TLS and Flower: how messages reach the sites."""
