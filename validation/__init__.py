"""A regression suite of derivatives and reference figures. Run it with `python -m validation`."""

from validation.checks import Derivative, Value, case, load

__all__ = ["Derivative", "Value", "case", "load"]
