"""`outrider train`: a model invents questions and answers them, and a draft head learns from that.

`questions.py` and `writer.py` make the text, which `corpus.py` keeps. `learner.py` fits a head to
it, and `trainer.py` divides the time between the two.
"""
