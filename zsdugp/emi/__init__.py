"""Cancellation of electromagnetic interference (EMI) with sense channels. NumPy only, for the acquisition stage."""
