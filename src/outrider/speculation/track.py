from outrider.speculation.step import Reason

__all__ = ["Reason"]
