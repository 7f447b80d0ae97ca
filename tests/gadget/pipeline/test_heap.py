from gadget.pipeline import heap


def test_heap_is_trimmed_once_in_each_interval(monkeypatch):
    calls, clock = [], [0]
    monkeypatch.setattr(heap, "_malloc_trim", lambda _: calls.append(clock[0]))
    monkeypatch.setattr(heap, "monotonic", lambda: clock[0])
    trimmer = heap.HeapTrimmer()
    for clock[0] in range(10):
        trimmer.trim_if_due()
    assert calls == [3, 6, 9]
