"""Restates the TIR of a kernel in the types, literals and functions that WGSL has."""
