"""The `zsdugp` command. Heavy libraries are imported inside the commands, to keep `--help` fast."""
