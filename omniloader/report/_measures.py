"""The arithmetic that the padding report and the tuner share."""


def wasted_share(useful: float, spent: float) -> float:
    return max(0.0, 1 - useful / spent) if spent else 0.0


def amount(size: float) -> str:
    return f"{size:,.2f}".removesuffix(".00")
