"""Prints figures, and reports whether each meets its target."""


def print_figure(label, value, unit="", *, at_most=None, at_least=None):
    verdict = ""
    if at_most is not None:
        verdict = f"target at most {at_most:.3g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target at least {at_least:.3g}: {'met' if value >= at_least else 'MISSED'}"
    formatted_value = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    print(f"  {label:<72}{formatted_value:>10} {unit:<8}{verdict}".rstrip(), flush=True)
