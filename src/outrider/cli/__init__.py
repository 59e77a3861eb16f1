"""Implements the `outrider` command."""
