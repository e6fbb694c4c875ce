"""Masks inside the calls that JAX differentiates: long loops, convolutions and the like.

JAX multiplies the zero of an unselected branch by that branch's slope, which may be NaN. So its
linear code is run again here with a mask beside each value, and a masked product is a select.

selections  find the selections in a function, and make a select of each
linear      run linear code with masks
products    matrix products and convolutions
twofold     pass such code, and its hasty form, to an outer transformation
"""

from simjac._engine.masks.linear import applied
from simjac._engine.masks.selections import explicit, selects

__all__ = ["applied", "explicit", "selects"]
