"""A regression suite of derivatives and reference figures. Run it with `python -m validation`."""

from validation.checks import Derivative, Sweep, Value, case, load

__all__ = ["Derivative", "Sweep", "Value", "case", "load"]
