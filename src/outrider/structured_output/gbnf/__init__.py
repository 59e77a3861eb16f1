"""Translates llama.cpp's GBNF into llguidance's Lark, keeping the language exactly.

`parser` reads the text into a `tree`, `rewriting` turns that into a form that llguidance runs well,
`lexemes` decides which parts its lexer may match in one piece, and `lark` writes the result.
"""
