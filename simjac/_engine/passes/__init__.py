"""From a jaxpr to scheduled kernels: lanes, eliminate, join, strict and schedule."""
