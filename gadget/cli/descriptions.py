"""Text formatting of the result of `summarise_scan`."""

from collections.abc import Iterator
from typing import Any


def format_summary_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each row of `summary`."""
    for number, series in enumerate(summary["series"]):
        encoded, image, fov = (_format_sizes(series[name]) for name in ("encoded_matrix", "image_matrix", "fov_mm"))
        yield f"Series {number}", _format_counts(series)
        yield "Matrix", f"{encoded} encoded, {image} in the image" + f", over {fov} mm" * all(series["fov_mm"])
        texts = [_format_sampling(contrast) for contrast in series["sampling"]]
        for index, text in enumerate(texts if len(set(texts)) > 1 else texts[:1]):
            yield f"Contrast {index}" if len(set(texts)) > 1 else "Sampling", text
        yield "Channels", _format_channels(series)
        yield "Calibration", series["calibration"]
        yield "Noise", series["noise"]
    if timing := summary.get("qalas"):
        yield "QALAS maps", ", ".join(f"{name} {value:g}" for name, value in timing.items())
    for repair in summary["repairs"]:
        yield "Repair", repair
    yield "Memory", f"about {summary['memory_gb']} GB"


def format_headline(series: dict[str, Any]) -> str:
    """Return one line with the counts, the matrix and the sampling of `series`, an entry of a summary."""
    sampling = dict.fromkeys(map(_format_sampling, series["sampling"]))
    text = f"{_format_counts(series)} of {_format_sizes(series['encoded_matrix'])}; sampling: {' / '.join(sampling)}"
    return text + f"; channels: {_format_channels(series)}" * ("emi_reduction_db" in series)


def _format_channels(series: dict[str, Any]) -> str:
    if "emi_reduction_db" not in series:
        return "all imaging"
    imaging, sense = (
        ",".join(str(channel) for channel, role in enumerate(series["channel_roles"]) if role == name)
        for name in ("imaging", "emi")
    )
    return f"{imaging} imaging, {sense} EMI sense, cancelled by {series['emi_reduction_db']} dB"


def _format_sizes(sizes: list[float]) -> str:
    return " x ".join(f"{size:g}" for size in sizes)


def _format_counts(series: dict[str, Any]) -> str:
    counts = {name.removeprefix("n_"): count for name, count in series.items() if name.startswith("n_")}
    slice_count = counts.pop("slices")
    listed_counts = {name: count for name, count in counts.items() if count > 1 or name == "coils"}
    listed_counts["volumes" if series["encoded_matrix"][2] > 1 else "slices"] = slice_count
    return ", ".join(f"{count} {name if count > 1 else name[:-1]}" for name, count in listed_counts.items())


def _format_sampling(contrast: dict[str, Any]) -> str:
    parts = [f"{contrast['acceleration']}x acceleration"] * (contrast["acceleration"] > 1)
    parts += ["scattered samples within the readouts"] * contrast.get("is_scattered", False)
    for name, axis in ((name, contrast[name]) for name in "xyz" if name in contrast):
        if axis["skipped"]:
            parts.append(f"partial Fourier {axis['fraction']:.2f} along {name}, {axis['skipped']} side skipped")
        if axis["resolution"] < 1:
            parts.append(f"{axis['resolution']:.0%} resolution along {name}")
    return "; ".join(parts) or "full"
