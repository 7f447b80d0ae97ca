"""Forwarding of logged warnings to the user."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _DeduplicatingHandler(logging.Handler):
    def __init__(self, format_text: Callable[[str], str | None], send_text: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._format_text, self._send_text, self._sent_texts = format_text, send_text, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := self._format_text(record.getMessage())) is not None and text not in self._sent_texts:
            self._sent_texts.add(text)
            self._send_text(text)


@contextmanager
def forward_warnings(format_text: Callable[[str], str | None], send_text: Callable[[str], None]) -> Iterator[None]:
    """Forward each distinct warning once, even if every slice logs it.

    Args:
        format_text: maps a logged message to the text to send, or to None to ignore it.
        send_text: receives that text.
    """
    logging.getLogger().addHandler(handler := _DeduplicatingHandler(format_text, send_text))
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
