"""SGLang: hooks that put a Comm in front of its tensor and expert groups."""
