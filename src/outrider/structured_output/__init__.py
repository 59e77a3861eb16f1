"""Structured output, through llguidance.

A small grammar can take hours, all memory or the whole stack, at any token and in native code that
nothing can interrupt. So the server's own process never runs one: each call's grammar has a worker
process, which is ended when it passes a limit.

In the server: `compiler` checks a grammar and gives each reply a `constraint`, which asks its
questions through a `connection`. Outside it: the `fork_server` starts each `worker`, which does the
`translation` and the matching.
"""
