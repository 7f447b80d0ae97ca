"""Siemens raw data (`.dat`) of software VB to XA. Every module but `source` needs twixtools."""
