"""Input formats, each read as an MRD header followed by acquisitions. `registry` lists them."""
