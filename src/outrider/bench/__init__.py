"""Measures speculation against plain decoding and other servers, for `outrider bench`."""
