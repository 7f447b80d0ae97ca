"""The ISMRMRD (MRD) format: message codec, header, vendor conventions and builders. Nothing here imports torch."""
