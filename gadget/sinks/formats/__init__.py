"""One module per output format, named like its entry in `gadget.sinks.registry.FORMATS`.

A module must define

    write_images(path: Path, images: Sequence[AnyImage], scan: ScanIdentity) -> None

`path` is a temporary path that replaces the output on success. Each image has the header fields of an `ismrmrd.Image`,
`meta`, and `data` of shape (1, z, y, x). Store `scan.fingerprint` as ASCII anywhere in the file: a file without it is
never overwritten. Raise `OutputError` for images that the format cannot hold.

A module may define

    is_zsdugp_output(path: Path) -> bool
        Whether zsdugp wrote the existing `path`. By default, whether it is a file that contains a fingerprint.
    check_layout(images: Sequence[AnyImage]) -> None
        Raise `OutputError` before the reconstruction, given blank images with the final shapes and positions.
    make_header_file(images: Sequence[AnyImage], scan: ScanIdentity) -> str
        The text of the second file of a pair. Required with `header_suffix`.
    make_sidecars(images: Sequence[AnyImage], scan: ScanIdentity) -> dict[str, str]
        The text of each file beside the output, by suffix. Required with `has_sidecars`.
    write_stream(file: BinaryIO, header: Message, images: Iterable[ismrmrd.Image]) -> None
        Write each image on arrival. Required with `supports_streaming`.
"""
