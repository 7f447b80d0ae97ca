"""Acquisition stages: corrections of single readouts, before they are sorted into frames."""
