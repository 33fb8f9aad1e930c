"""Amounts in a few characters, for people."""

import math


def short_count(count: float) -> str:
    """1,234 and 12.3M"""
    return f"{count:,.0f}" if count < 99_999.5 else _scaled(count, ("", "k", "M", "G", "T"))


def short_size(size: float) -> str:
    return _scaled(size, (" B", " kB", " MB", " GB", " TB", " PB"))


def short_time(seconds: float) -> str:
    """In the units that options take: 0.4s, 12s, 5m10s, 3h2m, 2d4h."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    parts: list[str] = []
    left = round(seconds)
    for unit, length in (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    power = min(int(math.log10(max(amount, 1) / 0.9995) // 3), len(units) - 1)
    return f"{amount / 1000**power:.3g}{units[power]}"
