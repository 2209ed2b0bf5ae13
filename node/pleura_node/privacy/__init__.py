"""The guarantee: the noised step, its timing, the ledger and the audit."""
