"""Numbers of bytes, for people to read."""


def readable(size: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:,.1f} {unit}"
