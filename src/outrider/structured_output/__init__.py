"""Structured output (guided decoding) with JSON schemas, regexes and grammars, through llguidance.

A small grammar can take hours, all memory or the whole stack, at any token and in native code that
nothing can interrupt. So the server's own process never runs one: each request's grammar has a
worker process, which is killed when it passes a limit.

In the server, `compiler` checks a grammar and gives each reply a `constraint`, which gets its masks
through a `connection`. The `fork_server` starts each `worker`, which translates and matches.
"""
