"""Inline reconstruction: the Gadgetron gadget, the MRD server and its client."""
