"""The derivative compiler. Data flows one way: trace, lanes, eliminate, join, emit."""
